# The config.yaml of a run of mnist_cnn by the release 0da0089, with its two paths shortened.
VERSION: 1
PLUGINS: []
SEED: 0
DETERMINISTIC: false
CUDNN_ENABLED: true
CUDNN_BENCHMARK: null
TF32: true
OPT_LEVEL: null
OUTPUT_DIR: run
LOG_INTERVAL: 100
MODEL:
  NAME: mnist_cnn
  ARGS: {}
  BACKBONE:
    NAME: resnet18
    ARGS: {}
    WEIGHTS: ''
    FREEZE_AT: 0
    FROZEN_BN: false
  NECK:
    NAME: fpn
    ARGS: {}
  ANCHORS:
    NAME: grid
    ARGS: {}
  RPN_HEAD:
    NAME: rpn
    ARGS: {}
  RPN_MATCHER:
    NAME: iou
    ARGS: {}
  RPN_SAMPLER:
    NAME: random
    ARGS: {}
  RPN_BOX_CODER:
    NAME: deltas
    ARGS: {}
  RPN_BOX_LOSS:
    NAME: smooth_l1
    ARGS: {}
  ROI_STAGE:
    NAME: standard
    ARGS: {}
  ROI_POOLER:
    NAME: roi_align
    ARGS: {}
  ROI_MATCHER:
    NAME: iou
    ARGS: {}
  ROI_SAMPLER:
    NAME: random
    ARGS: {}
  ROI_BOX_CODER:
    NAME: deltas
    ARGS: {}
  ROI_BOX_LOSS:
    NAME: smooth_l1
    ARGS: {}
  ROI_BOX_HEAD:
    NAME: two_fc
    ARGS: {}
  ROI_MASK_HEAD:
    NAME: conv_mask
    ARGS: {}
  ROI_KEYPOINT_HEAD:
    NAME: conv_keypoint
    ARGS: {}
    MIN_KEYPOINTS_PER_IMAGE: 0
  RETINANET_HEAD:
    NAME: retinanet_towers
    ARGS: {}
  RETINANET_MATCHER:
    NAME: iou
    ARGS: {}
  RETINANET_BOX_CODER:
    NAME: deltas
    ARGS: {}
  RETINANET_BOX_LOSS:
    NAME: l1
    ARGS: {}
  FCOS_HEAD:
    NAME: fcos_towers
    ARGS: {}
  FCOS_MATCHER:
    NAME: center
    ARGS: {}
  FCOS_BOX_CODER:
    NAME: distances
    ARGS: {}
  FCOS_BOX_LOSS:
    NAME: giou
    ARGS: {}
  MASK_ON: null
  KEYPOINT_ON: null
  WEIGHTS: ''
  NUM_CLASSES: 0
  DEVICE: auto
  CHANNELS_LAST: null
  CPU_KERNELS: true
  SYNC_BN: false
  ACTIVATION_CHECKPOINTING: false
  BLOCKS: []
  COMPILE: false
  PIXEL_MEAN:
  - 33.3285
  PIXEL_STD:
  - 78.5655
DATASETS:
  ROOT: mnist
  FORMAT: ''
  HOLDOUT: 0.2
  HOLDOUT_SEED: 0
  TRAIN:
  - NAME: mnist
    ARGS:
      split: train
  TEST:
  - NAME: mnist
    ARGS:
      split: test
  STREAMS: {}
INPUT:
  SIZE:
  - 28
  - 28
  MIN_SIZE_TRAIN:
  - 800
  MAX_SIZE_TRAIN: 1333
  MIN_SIZE_TEST: 800
  MAX_SIZE_TEST: 1333
  KEYPOINT_FLIP_PAIRS: null
  KEYPOINT_OFFSET: 0.0
  CLASS_FLIP_PAIRS: null
  PIXEL_RANGE: null
  TRANSPARENCY: null
  TRAIN_TRANSFORMS: []
  TEST_TRANSFORMS: []
  BATCH_TRANSFORMS: []
  REDUCED_DECODING: true
  PAD_MULTIPLE: 32
DATALOADER:
  NUM_WORKERS: null
  CACHE: null
  ASPECT_RATIO_GROUPING: true
  FILTER_EMPTY_ANNOTATIONS: false
  REPEAT_THRESHOLD: 0.0
SOLVER:
  IMS_PER_BATCH: 64
  MICRO_BATCH: 0
  SCALE_WITH_WORLD_SIZE: none
  MAX_EPOCHS: 1
  MAX_ITER: 2
  STEP:
    NAME: train_step
    ARGS: {}
  OPTIMIZER:
    NAME: adam
    ARGS:
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      fused: null
  BASE_LR: 0.001
  BACKBONE_MULTIPLIER: 1.0
  LAYER_DECAY: 1.0
  PARAM_GROUPS: []
  WEIGHT_DECAY: null
  WEIGHT_DECAY_NORM: null
  WEIGHT_DECAY_BIAS: null
  LR_SCHEDULER:
    NAME: constant
    ARGS: {}
  WARMUP_ITERS: 0
  WARMUP_FACTOR: 0.001
  CLIP_GRADIENTS:
    ENABLED: false
    CLIP_TYPE: full_model
    CLIP_VALUE: 1.0
    NORM_TYPE: 2.0
  PRECISION: auto
  LOSS_SCALE: dynamic
  CHECKPOINT_PERIOD: 0
CHECKPOINT:
  KEEP: 3
  MINUTES: 15.0
  DIR: ''
  MODEL_FILE: ''
  REMOTE: ''
  REMOTE_TIMEOUT: 600.0
TEST:
  EVALUATORS: []
  EVAL_PERIOD: 0
  BEST_METRIC: ''
  BEST_MODE: null
  IMS_PER_BATCH: 250
  DETECTIONS_PER_IMAGE: null
  KEYPOINT_OKS_SIGMAS: []
DISTRIBUTED:
  STRATEGY: ddp
  BACKEND: auto
  TIMEOUT: null
  FIND_UNUSED_PARAMETERS: false
DEFAULT_HOOKS:
- NAME: finite_guard
  ARGS: {}
  PRIORITY: null
- NAME: checkpoint
  ARGS: {}
  PRIORITY: null
- NAME: evaluation
  ARGS: {}
  PRIORITY: null
- NAME: throughput
  ARGS: {}
  PRIORITY: null
- NAME: timing
  ARGS: {}
  PRIORITY: null
- NAME: logger
  ARGS: {}
  PRIORITY: null
- NAME: jsonl
  ARGS: {}
  PRIORITY: null
- NAME: tensorboard
  ARGS: {}
  PRIORITY: null
HOOKS: []
