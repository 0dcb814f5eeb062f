"""Compilers whose caches are empty, as in a new container."""

import importlib.util

import pytest


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="this torch has no Triton")
def test_triton_builds_and_loads_a_module(job):
    job.environment["HOME"] = str(job.folder)
    job.write(
        "train.py",
        '''
        from triton.runtime.build import compile_module_from_src
        source = """
        #include <Python.h>
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "utils", "built", -1};
        PyMODINIT_FUNC PyInit_utils(void) { return PyModule_Create(&module); }
        """
        assert compile_module_from_src(source, "utils").__doc__ == "built"
        ''',
    )
    result = job.check()
    result.assert_ran_to_its_end()
    assert ".triton/cache" in result.report["guard"]["diverted"]
