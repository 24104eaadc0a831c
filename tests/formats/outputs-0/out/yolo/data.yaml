train: images
val: images
names:
  0: red circle
  1: yellow circle
