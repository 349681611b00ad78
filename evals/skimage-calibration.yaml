# Half of skimage-photos. It shares no picture with skimage-test.
# The documentation of skimage.data credits each one.
version: 1
holds: images
skimage:
  - astronaut.png
  - brick.png
  - cell.png
  - chelsea.png
  - clock_motion.png
  - grass.png
  - hubble_deep_field.jpg
  - microaneurysms.png
  - page.png
