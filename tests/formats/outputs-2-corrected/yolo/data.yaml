train: images
val: images
names:
  0: red circle
  1: yellow circle
# description: Model-labelled, with a person's corrections
# model: shapes
# weights: 3ed981a546a5ad16b5c6006922d17edc176aee412d90d33c53b594a1adfc705e
# prompts:
#   red circle:
#   - red circle
#   yellow circle:
#   - yellow circle
# encoder: a8cc3fa3355ccd4678fd633f7434dd070b9fc489e7270173899182e49ef10fe0
# default_encoder: shapes:toy
# conf: 0.25
# iou: 0.7
# imgsz: 320
# class_conf: {}
# corrected:
# - confirmed.jpg
# - edited.jpg
# - layered.jpg
# partly_corrected:
# - judged.jpg
