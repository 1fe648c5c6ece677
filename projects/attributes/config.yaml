# Faster R-CNN that also says whether each object is cut off, as Pascal VOC's <truncated> does.
_BASE_: faster_rcnn_r18_small
PLUGINS: [attributes.py]
OUTPUT_DIR: output/attributes
DATASETS:
  OBJECT_FIELDS: [truncated]
MODEL:
  ROI_BRANCHES: [attributes]
TEST:
  EVALUATORS: [coco, attributes]
