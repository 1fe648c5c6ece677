# Faster R-CNN, with the Seesaw loss in its box head.
_BASE_: faster_rcnn_r18_small
PLUGINS: [seesaw.py]
OUTPUT_DIR: output/seesaw
MODEL:
  ROI_CLASS_LOSS: {NAME: seesaw, ARGS: {p: 0.8, q: 2}}
