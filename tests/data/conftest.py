import datasets
import pytest

from transformers_ut.data import read_pairs


@pytest.fixture(scope="package", autouse=True)
def cache(tmp_path_factory):
    """Keep the tests out of the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", folder)
        patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        patch.setenv("HF_DATASETS_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    """Write text or bytes, exactly as given, to a file of that name."""
    folder = tmp_path_factory.mktemp("files")

    def save(content, name="data.csv"):
        path = folder / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture(scope="module")
def read(save):
    """The pairs in a file with this content, as tuples, and the report."""

    def read(content, name="data.csv", **options):
        dataset, report = read_pairs(save(content, name), **options)
        return [(row["source"], row["target"]) for row in dataset], report

    return read
