"""The names of the built-in components, under the module that registers each. A test keeps these tables true.

A look-up imports the one module that it needs, and a suggestion imports none.
"""

TASKS = {
    "framework.classification.task": ["classification"],
    "framework.detection.task": ["detection"],
    "framework.multi_label.task": ["multi_label"],
    "framework.oriented.task": ["oriented"],
}
MODELS = {
    "framework.classification.classifier": ["classifier"],
    "framework.detection.models.one_stage.retinanet": ["retinanet"],
    "framework.detection.models.one_stage.fcos": ["fcos"],
    "framework.detection.models.rcnn.rcnn": ["keypoint_rcnn", "mask_rcnn", "faster_rcnn"],
    "framework.detection.models.transformers.hf_detector": ["hf_detector"],
    "framework.classification.small_cnns": ["mnist_cnn", "cifar10_cnn"],
    "framework.multi_label.model": ["multi_label_classifier"],
    "framework.oriented.fcos": ["oriented_fcos"],
}
BACKBONES = {
    "framework.modeling.backbones.resnet": [
        "resnet18",
        "resnet34",
        "resnet50",
        "resnet101",
        "resnet152",
        "resnext50_32x4d",
        "resnext101_32x8d",
        "resnext101_64x4d",
        "wide_resnet50_2",
        "wide_resnet101_2",
    ],
    "framework.modeling.backbones.timm_backbone": ["timm"],
}
DATASETS = {
    "framework.classification.dataset": ["classification"],
    "framework.classification.coco_first_label": ["coco_first_label"],
    "framework.detection.data.dataset": ["detection"],
    "framework.classification.cifar10": ["cifar10"],
    "framework.classification.mnist": ["mnist"],
    "framework.multi_label.dataset": ["multi_label"],
    "framework.data.datasets.shapes": ["shapes"],
    "framework.data.datasets.unlabelled": ["unlabelled"],
}
READERS = {
    "framework.annotations.readers.coco.reader": ["coco"],
    "framework.annotations.readers.voc": ["voc"],
    "framework.annotations.readers.yolo": ["yolo"],
    "framework.annotations.readers.class_folders": ["folders"],
    "framework.annotations.readers.table": ["table"],
    "framework.annotations.readers.labelme": ["labelme", "labelme_flags"],
    "framework.annotations.readers.cvat": ["cvat", "cvat_tags"],
    "framework.annotations.readers.label_studio": ["label_studio", "label_studio_choices"],
    "framework.annotations.readers.via": ["via", "via_attributes"],
    "framework.annotations.readers.createml": ["createml"],
    "framework.annotations.readers.box_table": ["box_table"],
    "framework.annotations.readers.dota": ["dota"],
    "framework.annotations.readers.metadata_jsonl": ["metadata_jsonl", "metadata_labels"],
    "framework.annotations.readers.parquet": ["parquet", "parquet_boxes"],
    "framework.annotations.readers.webdataset": ["webdataset", "webdataset_boxes"],
}
TRANSFORMS = {
    "framework.data.transforms.geometric": [
        "resize",
        "resize_without_antialiasing",
        "resize_short_side",
        "resize_shortest_edge",
        "rescale",
        "flip",
        "crop",
        "shift",
        "large_scale_jitter",
        "zoom_out",
        "color_jitter",
    ],
    "framework.data.transforms.photo": ["random_resized_crop", "center_crop", "rand_augment", "random_erasing"],
    "framework.oriented.rotation": ["rotate"],
    "framework.data.transforms.views": ["views"],
    "framework.detection.data.tiles": ["crop_around_objects"],
    "framework.detection.data.transforms": ["mosaic", "mixup", "copy_paste", "iou_crop"],
}
BATCH_TRANSFORMS = {
    "framework.data.transforms.batched": ["flip", "shift", "random_resized_crop", "color_jitter", "random_erasing"],
}
SAMPLERS = {"framework.data.orders": ["shuffle", "class_balanced", "pk"]}
OPTIMIZERS = {
    "framework.solver.optimizers": ["sgd", "adam", "adamw"],
    "framework.solver.lamb": ["lamb"],
    "framework.solver.novograd": ["novograd"],
    "framework.solver.muon": ["muon"],
    "framework.solver.apex": ["FusedAdam", "FusedSGD", "FusedLAMB", "FusedNovoGrad"],
}
LR_SCHEDULERS = {
    "framework.solver.lr_schedules": ["constant", "multistep", "cosine", "one_cycle"],
}
STEPS = {
    "framework.engine.train_step": ["train_step"],
    "framework.engine.mixup": ["mixup", "cutmix", "mixup_or_cutmix"],
}
HOOKS = {
    "framework.hooks.checkpoint": ["checkpoint"],
    "framework.hooks.console": ["logger"],
    "framework.hooks.evaluation": ["evaluation"],
    "framework.hooks.finite_guard": ["finite_guard"],
    "framework.hooks.jsonl": ["jsonl"],
    "framework.hooks.tensorboard": ["tensorboard"],
    "framework.hooks.throughput": ["throughput"],
    "framework.hooks.timing": ["timing"],
    "framework.hooks.early_stopping": ["early_stopping"],
    "framework.hooks.ema": ["moving_average"],
    "framework.hooks.freeze": ["freeze", "unfreeze"],
    "framework.hooks.native_call": ["native_call"],
    "framework.hooks.profiler": ["profiler"],
    "framework.hooks.validation_loss": ["validation_loss"],
    "framework.hooks.mlflow": ["mlflow"],
    "framework.hooks.wandb": ["wandb"],
}
EVALUATORS = {
    "framework.classification.accuracy": ["accuracy"],
    "framework.detection.evaluation.coco_evaluator": ["coco"],
    "framework.multi_label.evaluator": ["multi_label"],
    "framework.oriented.evaluator": ["oriented"],
}
WEIGHT_CONVERTERS = {"framework.detection.weights.converters": ["detectron2", "torchvision_detector"]}
RUNTIMES = {"framework.exported.onnx_runtime": ["onnxruntime"], "framework.exported.open_vino": ["openvino"]}
FILE_SCORERS = {"framework.detection.evaluation.results_file": ["coco"]}
