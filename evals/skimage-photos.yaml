# The photographs that are installed with scikit-image. Only one view of its stereo pair is used.
# The documentation of skimage.data credits each one.
version: 1
holds: images
skimage:
  - astronaut.png
  - brick.png
  - camera.png
  - cell.png
  - chelsea.png
  - clock_motion.png
  - coffee.png
  - coins.png
  - grass.png
  - gravel.png
  - hubble_deep_field.jpg
  - ihc.png
  - microaneurysms.png
  - moon.png
  - motorcycle_left.png
  - page.png
  - retina.jpg
  - rocket.jpg
  - text.png
