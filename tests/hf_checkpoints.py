"""Small random detectors of each family, saved by transformers with their processors."""

import torch
import transformers

FAMILIES = ("detr", "d_fine", "rf_detr")
RECIPES = {"detr": "detr_r50", "d_fine": "dfine_nano", "rf_detr": "rf_detr_nano"}
NAMES = ("red", "sofa", "blue", "yellow")  # of the blocks' classes, green is new
SIDE = 64
LAYERS = {"d_model": 32, "decoder_layers": 3, "decoder_ffn_dim": 32, "num_queries": 12, "dropout": 0.0}


def _detr(labels):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 32], depths=[1, 1, 1], layer_type="basic", out_features=["stage3"]
    )
    sizes = {"encoder_layers": 1, "encoder_ffn_dim": 32, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = transformers.DetrConfig(backbone_config=backbone, **sizes, **LAYERS, **labels, init_std=0.15)
    size = {"shortest_edge": SIDE, "longest_edge": 2 * SIDE}
    return config, transformers.DetrImageProcessor(size=size, image_mean=[0.5, 0.4, 0.3], image_std=[0.2, 0.3, 0.4])


def _d_fine(labels):
    backbone = transformers.HGNetV2Config(
        stem_channels=[3, 8, 8],
        hidden_sizes=[8, 16, 32, 32],
        stage_in_channels=[8, 8, 16, 32],
        stage_mid_channels=[8, 8, 8, 8],
        stage_out_channels=[8, 16, 32, 32],
        stage_num_blocks=[1, 1, 1, 1],
        stage_numb_of_layers=[1, 1, 1, 1],
        out_indices=[2, 3],
    )
    config = transformers.DFineConfig(
        backbone_config=backbone,
        freeze_backbone_batch_norms=False,
        encoder_in_channels=[16, 32],
        feat_strides=[8, 16],
        encode_proj_layers=[1],
        encoder_hidden_dim=32,
        encoder_ffn_dim=32,
        encoder_attention_heads=2,
        decoder_in_channels=[32, 32],
        decoder_attention_heads=2,
        num_feature_levels=2,
        num_denoising=8,
        depth_mult=0.34,
        hidden_expansion=0.5,
        initializer_range=0.15,
        **LAYERS,
        **labels,
    )
    return config, transformers.RTDetrImageProcessor(size={"height": SIDE, "width": SIDE})


def _rf_detr(labels):
    backbone = transformers.RfDetrDinov2Config(
        hidden_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        mlp_ratio=1,
        image_size=48,  # not the input's, so that the position embeddings are resized
        patch_size=8,
        num_windows=2,
        out_features=["stage1", "stage2"],
    )
    heads = {"decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 2}
    config = transformers.RfDetrConfig(
        backbone_config=backbone, c2f_num_blocks=1, group_detr=2, **heads, **LAYERS, **labels
    )
    return config, transformers.RfDetrImageProcessor(size={"height": SIDE, "width": SIDE})


def write_checkpoint(folder, family, names=NAMES):
    """Saves a model that knows `names`. Noise on all weights stands in for training: it leaves no two scores equal."""
    labels = {"id2label": dict(enumerate(names)), "label2id": {name: row for row, name in enumerate(names)}}
    config, processor = {"detr": _detr, "d_fine": _d_fine, "rf_detr": _rf_detr}[family](labels)
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForObjectDetection.from_config(config)
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.03 * torch.randn_like(weight)
        for _ in range(20):  # BatchNorm's statistics
            model(torch.rand(2, 3, SIDE, SIDE))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def settings(checkpoint):
    """The recipe of the family that the folder is named for, and overrides for four steps on the blocks."""
    keys = {
        "MODEL.ARGS.pretrained": str(checkpoint),
        "MODEL.DEVICE": "cpu",
        "DATASETS.ROOT": "blocks",
        "DATALOADER.NUM_WORKERS": 0,
        **{f"INPUT.{name}": SIDE for name in ("SIZE", "MIN_SIZE_TRAIN", "MIN_SIZE_TEST")},
        "SOLVER.IMS_PER_BATCH": 4,
        "SOLVER.MAX_ITER": 4,
        "SOLVER.PRECISION": "fp32",
        "TEST.DETECTIONS_PER_IMAGE": 12,
        "LOG_INTERVAL": 1,
        "OUTPUT_DIR": "out",
    }
    return RECIPES[checkpoint.name], *(word for pair in keys.items() for word in pair)
