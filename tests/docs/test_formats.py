from importlib import import_module

from tests.docs import formats
from tests.docs.pages import ROOT


def test_every_version_is_the_one_that_the_page_states():
    files = [file for file in ROOT.glob("lab/**/*.py") if "\nFORMAT_VERSION = " in file.read_text()]
    modules = [import_module(".".join(file.relative_to(ROOT).with_suffix("").parts)) for file in files]
    (version,) = {module.FORMAT_VERSION for module in modules}
    assert f"Every version is {version} " in formats.PAGE.read_text()


def test_a_kind_or_file_that_the_page_lacks_is_found(tmp_path):
    for name in (".lock", "shard-00003.safetensors", "new.csv"):
        (tmp_path / name).touch()
    (tmp_path / "run.json").write_text('{"kind": "novel"}')
    assert formats.undocumented(tmp_path) == ["new.csv", "novel"]
