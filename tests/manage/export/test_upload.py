"""An export on S3 is checked, can be resumed, and says when it is whole."""

import hashlib

from support.building import contents


def test_an_export_on_s3_has_the_files_of_a_local_one(shared, s3, cli, tmp_path):
    command = ["export", shared.folder, "--format", "hf", "--json", "--output"]
    cli(*command, "local")
    result, found = cli(*command, s3).json, contents(s3)
    assert result["files"] == {name: len(data) for name, data in found.items()}
    listed = dict(line.split()[::-1] for line in found.pop("_SUCCESS").decode().splitlines())
    assert found == contents(tmp_path / "local")
    assert listed == {name: hashlib.sha256(data).hexdigest() for name, data in found.items()}
    assert "is not empty" in cli(*command, s3, code=2).err


def test_an_interrupted_export_is_resumed_only_by_the_same_export(shared, s3, proxy, cli):
    command, written = ["export", shared.folder, "--format", "nanogpt", "--output", s3], []
    proxy.choose = lambda request: (
        "403" if request.command == "PUT" and "val.bin" in request.path else None
    )
    cli(*command, code=1)
    assert contents(s3).keys() == {"_UNFINISHED", "train.bin"}
    proxy.choose = lambda request: (
        written.append(request.path) if request.command == "PUT" else None
    )
    assert "left unfinished" in cli(*command, "--shuffle-seed", 1, code=2).err
    cli(*command)
    assert not any("train.bin" in path for path in written)
    assert {"_SUCCESS", "val.bin", "meta.json"} <= contents(s3).keys()
    assert "_UNFINISHED" not in contents(s3)
