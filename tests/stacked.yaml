_BASE_: toy.yaml
PLUGINS: scale_plugin.py
OUTPUT_DIR: output/toy
MODEL: {NAME: stacked_net}
