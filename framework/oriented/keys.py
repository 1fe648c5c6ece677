"""The config keys of the oriented detector's parts. Importing this does not import torch."""

from framework import Part, declare_keys
from framework.detection import BOX_CODERS, BOX_LOSSES, HEADS, MATCHERS, SUPPRESSORS

HEADS.add_modules({".head": ["oriented_towers"]})
MATCHERS.add_modules({".matcher": ["oriented_center"]})
BOX_CODERS.add_modules({".coding": ["phases"]})
BOX_LOSSES.add_modules({".coding": ["phase_distance"]})
SUPPRESSORS.add_modules({".nms": ["oriented_nms"]})

declare_keys(
    {
        "MODEL.ORIENTED_HEAD": Part(HEADS, "oriented_towers"),
        "MODEL.ORIENTED_MATCHER": Part(MATCHERS, "oriented_center"),
        "MODEL.ORIENTED_BOX_CODER": Part(BOX_CODERS, "phases"),
        "MODEL.ORIENTED_BOX_LOSS": Part(BOX_LOSSES, "phase_distance"),
        "MODEL.ORIENTED_NMS": Part(SUPPRESSORS, "oriented_nms"),
    }
)
