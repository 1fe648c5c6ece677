# FCOS, with its positions matched by ATSS.
_BASE_: fcos_r18_small
PLUGINS: [atss.py]
OUTPUT_DIR: output/atss
MODEL:
  FCOS_MATCHER: {NAME: atss, ARGS: {nearest: 9}}
