# What the recipes that fine-tune a COCO detector of transformers share. They are set for a few hundred images.
MODEL:
  NAME: hf_detector
DATASETS:
  TRAIN:
    - {NAME: detection, ARGS: {split: train}}
  TEST:
    - {NAME: detection, ARGS: {split: val}}
SOLVER:
  IMS_PER_BATCH: 4
  OPTIMIZER: adamw
  BASE_LR: 1e-4
  WEIGHT_DECAY: 1e-4
  CLIP_GRADIENTS: {ENABLED: true, CLIP_VALUE: 0.1}
  LR_SCHEDULER: cosine
  MAX_ITER: 300
  CHECKPOINT_PERIOD: 100
TEST:
  EVAL_PERIOD: 100
  IMS_PER_BATCH: 4
