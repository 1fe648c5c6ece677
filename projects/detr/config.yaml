# DETR with ResNet-50, trained on COCO by its authors. Evaluate it as it is, or fine-tune it.
PLUGINS: [model.py]
OUTPUT_DIR: output/detr
MODEL:
  NAME: detr
  ARGS: {pretrained: facebook/detr-resnet-50}
DATASETS:
  TRAIN:
    - {NAME: detection, ARGS: {split: train}}
  TEST:
    - {NAME: detection, ARGS: {split: val}}
INPUT:
  MIN_SIZE_TRAIN: [480, 544, 608, 672, 736, 800]
  MAX_SIZE_TRAIN: 1333
  MIN_SIZE_TEST: 800
  MAX_SIZE_TEST: 1333
  TRAIN_TRANSFORMS: [resize_short_side, flip]
  TEST_TRANSFORMS: [resize_short_side]
SOLVER:
  IMS_PER_BATCH: 4
  OPTIMIZER: adamw
  BASE_LR: 1e-4
  BACKBONE_MULTIPLIER: 0.1
  WEIGHT_DECAY: 1e-4
  CLIP_GRADIENTS: {ENABLED: true, CLIP_VALUE: 0.1}
  LR_SCHEDULER: cosine
  MAX_EPOCHS: 10
TEST:
  IMS_PER_BATCH: 1
