# Semantic segmentation on a ResNet-18, sized for a few hundred images and a few minutes on a CPU.
PLUGINS: [segmentation]
OUTPUT_DIR: output/semantic_segmentation
MODEL:
  NAME: fpn_segmenter
  ARGS: {channels: 64}
  BACKBONE:
    NAME: resnet18
    WEIGHTS: hf://timm/resnet18.a1_in1k
    FREEZE_AT: 2
    FROZEN_BN: true
DATASETS:
  TRAIN:
    - {NAME: png_masks, ARGS: {split: train}}
  TEST:
    - {NAME: png_masks, ARGS: {split: val}}
INPUT:
  SIZE: [192, 192]
  TRAIN_TRANSFORMS: [crop, resize, flip]
  TEST_TRANSFORMS: [resize]
SOLVER:
  IMS_PER_BATCH: 8
  OPTIMIZER: adamw
  BASE_LR: 3e-3
  BACKBONE_MULTIPLIER: 0.1
  LR_SCHEDULER: cosine
  MAX_ITER: 400
TEST:
  EVAL_PERIOD: 400
