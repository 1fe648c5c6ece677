# DETR with ResNet-50, trained on COCO by its authors (Apache-2.0). It fine-tunes in minutes on a CPU.
_BASE_: bases/hf_detector.yaml
MODEL:
  ARGS: {pretrained: facebook/detr-resnet-50}
INPUT:
  MIN_SIZE_TRAIN: [320]
  MAX_SIZE_TRAIN: 533
  MIN_SIZE_TEST: 320
  MAX_SIZE_TEST: 533
  TRAIN_TRANSFORMS: [resize_short_side, flip]
  TEST_TRANSFORMS: [resize_short_side]
SOLVER:
  BACKBONE_MULTIPLIER: 0.1
  PRECISION: fp32  # as it was trained. `auto` is faster where there is bf16, and moves its AP on COCO by 0.1
