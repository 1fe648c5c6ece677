# An FCOS with half the width learns from the labels and from fcos_r18_small, which has to be trained first.
_BASE_: fcos_r18_small
PLUGINS: [feature_distillation.py]
OUTPUT_DIR: output/feature_distillation
MODEL:
  NECK: {ARGS: {channels: 32}}
SOLVER:
  STEP: {NAME: distil_features, ARGS: {teacher: output/fcos_r18_small/model_final.pth, weight: 10}}
