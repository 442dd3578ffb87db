import numpy as np
import pytest
import tensorflow_datasets as tfds

from jaxgibbs import datasets

PICTURES = np.random.default_rng(0).integers(256, size=(6, 4, 5, 3), dtype=np.uint8)


class Pictures(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "picture": tfds.features.Tensor(shape=(4, 5, 3), dtype=np.uint8),
            "kind": tfds.features.ClassLabel(num_classes=6),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("picture", "kind"),
        )

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for kind, picture in enumerate(PICTURES):
            yield kind, {"picture": picture, "kind": kind}


def test_a_prepared_source_becomes_arrays(tmp_path, monkeypatch):
    # TFDS would otherwise look for this set in its public bucket.
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    builder = Pictures(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare()
    x, y = datasets.from_tfds(builder.as_data_source(split="train"))
    assert sorted(y) == list(range(6))
    np.testing.assert_allclose(x, PICTURES[y] / 255, rtol=1e-7)
    with pytest.raises(TypeError, match="Pass one of them"):
        datasets.from_tfds(builder.as_data_source())


def test_features_can_be_named_and_faults_are():
    source = [{"a": np.ones(2), "b": 1}, {"a": np.ones(1), "b": 0}]
    x, y = datasets.from_tfds(source[:1], features=("a", "b"))
    assert (x.tolist(), y.tolist()) == ([[1, 1]], [1])
    with pytest.raises(ValueError, match=r"among \['a', 'b'\]"):
        datasets.from_tfds(source)
    with pytest.raises(ValueError, match=r"shape \(1,\) in example 1"):
        datasets.from_tfds(source, features=("a", "b"))
    with pytest.raises(ValueError, match="no examples"):
        datasets.from_tfds([])
