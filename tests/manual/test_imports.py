"""The folders' order is checked by lint-imports. This is about single files."""

import graphlib

import grimp


def test_no_file_is_in_a_cycle_of_imports():
    graph = grimp.build_graph("hotlap", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises CycleError, naming the files
    assert order.index("hotlap.plans.model") < order.index("hotlap.api.tune")
