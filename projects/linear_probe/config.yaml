# A linear probe on DINOv2, for any classification data. The sides are multiples of its patches of 14 pixels.
PLUGINS: [model.py]
OUTPUT_DIR: output/linear_probe
MODEL:
  NAME: dinov2_probe
  ARGS: {pretrained: facebook/dinov2-small}
DATASETS:
  TRAIN:
    - {NAME: classification, ARGS: {split: train}}
  TEST:
    - {NAME: classification, ARGS: {split: val}}
INPUT:
  SIZE: [112, 112]
  TRAIN_TRANSFORMS: [center_crop, flip]
  TEST_TRANSFORMS: [center_crop]
SOLVER:
  IMS_PER_BATCH: 32
  OPTIMIZER: adamw
  BASE_LR: 2e-3
  LR_SCHEDULER: cosine
  MAX_ITER: 100
TEST:
  EVAL_PERIOD: 100
