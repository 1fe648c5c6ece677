from types import SimpleNamespace

from framework import DATASETS


def test_the_labels_of_an_image_are_those_of_its_target():
    dataset = DATASETS.get("shapes")(task=SimpleNamespace(fields=["boxes", "labels"], object_fields=()))
    for index in range(6):
        assert dataset.labels_of(index) == dataset[index][1]["labels"].tolist()
