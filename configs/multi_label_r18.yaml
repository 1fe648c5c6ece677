# Fine-tunes ResNet-18 to give an image any number of labels: its tags, or the classes of its objects.
_BASE_: classify_r18
MODEL:
  NAME: multi_label_classifier
DATASETS:
  TRAIN:
    - {NAME: multi_label, ARGS: {split: train}}
  TEST:
    - {NAME: multi_label, ARGS: {split: val}}
INPUT:
  SIZE: [224, 224]
  # A small crop would cut off objects that the labels still name.
  TRAIN_TRANSFORMS: [{NAME: random_resized_crop, ARGS: {stretch: true, min_area: 0.7}}, flip]
SOLVER:
  BACKBONE_MULTIPLIER: 0.1
  MAX_ITER: 200
TEST:
  EVAL_PERIOD: 100
