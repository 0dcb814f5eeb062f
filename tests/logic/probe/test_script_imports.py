"""Which libraries the fork server is to import."""


def test_an_import_that_looking_at_the_script_causes_is_not_looked_at(probe, monkeypatch):
    imports, asked = probe["loaders.script_imports"], []
    witness = imports._Witness()

    def is_only_for_main(file, line):
        asked.append(line)
        return witness.find_spec("unparsing")

    monkeypatch.setattr(imports.source, "is_only_for_main", is_only_for_main)
    exec(compile("witness.find_spec('json')", "/job/train.py", "exec"), {"witness": witness})
    assert asked == [1]
    assert imports.libraries() == ["json"]
