# ResNet-18 as a classifier on COCO. An image's label is the category id of its first annotation, or 0 if it has none.
MODEL:
  NAME: classifier
  BACKBONE:
    NAME: resnet18
    WEIGHTS: hf://timm/resnet18.a1_in1k
DATASETS:
  TRAIN:
    - {NAME: coco_first_label, ARGS: {split: train2017}}
  TEST:
    - {NAME: coco_first_label, ARGS: {split: val2017}}
INPUT:
  SIZE: [224, 224]
  TRAIN_TRANSFORMS: [resize]
  TEST_TRANSFORMS: [resize]
SOLVER:
  IMS_PER_BATCH: 256
  OPTIMIZER:
    NAME: adam
  BASE_LR: 1e-5
  MAX_EPOCHS: 50
