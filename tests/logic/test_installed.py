"""Packages that were installed into a folder of the user's are libraries all the same."""

from ddpdoctor.protocol import installed, stacks


def test_only_what_an_installer_recorded_is_a_library(tmp_path, monkeypatch):
    (tmp_path / "plots-1.0.dist-info").mkdir()
    (tmp_path / "plots-1.0.dist-info/RECORD").write_text("plots/fonts.py,sha256=0,1\nsix.py,,\n")
    monkeypatch.setattr(installed, "_ELSEWHERE", installed.packages_on(f"/nowhere::{tmp_path}"))
    names = ("plots/fonts.py", "six.py", "train.py", "plots_of_mine/fonts.py")
    assert [stacks.is_library_file(f"{tmp_path}/{name}") for name in names] == [
        *(True, True),
        *(False, False),
    ]
    assert not stacks.is_library_file(f"{tmp_path}/plots/fonts.py", user_package="plots")
