# The other half of skimage-photos; see skimage-calibration.
# The documentation of skimage.data credits each one.
version: 1
holds: images
skimage:
  - camera.png
  - coffee.png
  - coins.png
  - gravel.png
  - ihc.png
  - moon.png
  - motorcycle_left.png
  - retina.jpg
  - rocket.jpg
  - text.png
