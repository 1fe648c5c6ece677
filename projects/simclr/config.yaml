# SimCLR on CIFAR-10's images, for a few minutes on a CPU. The labels serve only the k-NN score.
PLUGINS: [simclr.py]
OUTPUT_DIR: output/simclr
MODEL:
  NAME: simclr
  BACKBONE: {NAME: resnet18, ARGS: {zero_init_residual: true}}
DATASETS:
  TRAIN:
    - {NAME: cifar10, ARGS: {split: train}}
  TEST:
    - {NAME: cifar10, ARGS: {split: test}}
INPUT:
  SIZE: [32, 32]
  TRAIN_TRANSFORMS:
    - NAME: views
      ARGS:
        transforms:
          - random_resized_crop
          - flip
          - {NAME: color_jitter, ARGS: {brightness: 0.4, contrast: 0.4, saturation: 0.4}}
          - {NAME: random_grayscale, ARGS: {p: 0.2}}
  TEST_TRANSFORMS: [resize]
SOLVER:
  IMS_PER_BATCH: 128
  OPTIMIZER: adamw
  BASE_LR: 1e-3
  LR_SCHEDULER: cosine
  WARMUP_ITERS: 30
  MAX_ITER: 600
TEST:
  EVAL_PERIOD: 200
  IMS_PER_BATCH: 250
