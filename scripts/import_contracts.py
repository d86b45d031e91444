"""A contract for import-linter, which pyproject.toml names."""

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, output


class PrivateModules(Contract):
    """No package imports a module that has an underscore inside another package."""

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        crossings = []
        for module in sorted(graph.find_descendants("vla_rl")):
            _, package, *inside = module.split(".")
            if any(part.startswith("_") for part in inside):
                importers = graph.find_modules_that_directly_import(module)
                crossings += [
                    f"{importer} -> {module}" for importer in importers if importer.split(".")[1:2] != [package]
                ]
        return ContractCheck(kept=not crossings, metadata={"crossings": crossings})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for crossing in check.metadata["crossings"]:
            output.print_error(f"{crossing}: import it from what the package's __init__ exports.")
