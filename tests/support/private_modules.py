"""A contract for import-linter, whose own wildcards cannot match a leading underscore."""

from importlinter import Contract, ContractCheck, output


class PrivateModules(Contract):
    """A module whose name starts with `_` is imported only from within its parent package."""

    def check(self, graph, verbose):
        imports = [
            f"{importer} -> {module}"
            for module in graph.modules
            if "._" in module
            for importer in graph.find_modules_that_directly_import(module)
            if not f"{importer}.".startswith(module.rpartition("._")[0] + ".")
        ]
        return ContractCheck(kept=not imports, metadata={"imports": sorted(imports)})

    def render_broken_contract(self, check):
        for line in check.metadata["imports"]:
            output.print_error(line)
