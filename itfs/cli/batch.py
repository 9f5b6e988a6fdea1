"""Builds many libraries at once, into a bundle or the disk cache, and goes on past a failure."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path

import click
from tqdm import tqdm

from itfs import settings
from itfs.bundle import hosts, manifest, writer
from itfs.catalogue import TARGETS, Config
from itfs.cli.input.json_input import InputError
from itfs.errors import Error
from itfs.toolchain import render, tools
from itfs.toolchain.launcher import Launcher
from itfs.tuning import file as tuning_file


def build(configs: Iterable[Config], folder: Path | None, jobs: int, tuning: Path | None = None) -> None:
    try:
        tuned = tuning_file.read(tuning) if tuning else {}
        earlier = _earlier_bundle(folder) if folder else None
    except (Error, ValueError, OSError) as error:
        raise InputError(str(error)) from None
    fixed_sizes = [tuning_file.config_of(key, entry) for key, entry in tuned.items() if entry.fixed_n_k]
    wanted = list(dict.fromkeys([*configs, *fixed_sizes]))
    libraries, failures = _build_each(wanted, earlier, jobs)

    if folder is None:
        click.echo(f"{len(libraries)} of {len(wanted)} libraries are in the cache.")
    elif libraries or not failures:
        contents = {_role(config): content for config, content in libraries.items()}
        for role, content in sorted(contents.items()):
            note = "  (unchanged)" if _already_there(earlier, role, content.build_id) else ""
            click.echo(f"  {role:28} {len(content.data) / 1e3:7,.0f} kB{note}")
        contents[manifest.HEADER] = writer.Content(render.header().encode())
        if tuning:
            contents[manifest.TUNING] = writer.Content(tuning.read_bytes())
        bundle = writer.add(folder, contents)
        click.echo(f"Libraries in {bundle.folder}: {len(bundle.libraries)}. Set ITFS_BUNDLE to that folder.")
        _warn_of_stale_tuning(bundle)
        _warn_of_unlisted_files(bundle)

    for config, failure in failures.items():
        click.echo(f"\n{_role(config)}: {failure}", err=True)
    if failures:
        names = ", ".join(sorted(map(_role, failures)))
        raise Error(f"{len(failures)} of {len(wanted)} libraries failed to build: {names}")


def _earlier_bundle(folder: Path) -> manifest.Manifest:
    try:
        bundle = writer.existing(folder)
    except manifest.Damaged:
        if not (folder / writer.path_of(manifest.HEADER)).is_file():  # it may be another program's manifest
            raise
        kept = (folder / manifest.FILE_NAME).replace(folder / f"{manifest.FILE_NAME}.bak")
        click.echo(
            f"Warning: the manifest was damaged, so a new one is made. The old one is {kept}.", err=True
        )
        return writer.existing(folder)
    if bundle.libraries and (host := _host_of_compiler()):
        writer.require_host(bundle, host)  # now, or libraries for the other host would pass as unchanged
    return bundle


def _host_of_compiler() -> str | None:
    try:
        return hosts.of_triple(tools.run([*settings.cxx(), "-dumpmachine"]))
    except Error:
        return None  # a bundle that lacks nothing needs no working compiler


def _build_each(
    configs: Sequence[Config], earlier: manifest.Manifest | None, jobs: int
) -> tuple[dict[Config, writer.Content], dict[Config, Exception]]:
    libraries, failures = {}, dict[Config, Exception]()
    pool = ThreadPoolExecutor(jobs)
    try:
        futures = {pool.submit(_library, config, earlier): config for config in configs}
        for future in tqdm(as_completed(futures), "Building", len(futures), unit="library", disable=None):
            try:
                libraries[futures[future]] = future.result()
            except (Error, OSError) as error:
                failures[futures[future]] = error
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C starts no more compilers
    return libraries, failures


def _library(config: Config, earlier: manifest.Manifest | None) -> writer.Content:
    launcher = Launcher.of(config)
    path = _already_there(earlier, _role(config), launcher.build_id) or launcher.build()
    return writer.Content(path.read_bytes(), launcher.build_id)


def _already_there(bundle: manifest.Manifest | None, role: str, build_id: str) -> Path | None:
    if bundle and role in bundle.entries and bundle.entries[role].build_id == build_id:
        with suppress(Error):  # a missing or damaged file is built again
            return bundle.checked_path(role)
    return None


def _warn_of_stale_tuning(bundle: manifest.Manifest) -> None:
    """Also when the file came with an earlier build, whose libraries have just been replaced."""
    if manifest.TUNING not in bundle.entries:
        return
    try:
        tuned = tuning_file.read(bundle.checked_path(manifest.TUNING))
    except (Error, ValueError) as error:
        click.echo(f"Warning: {error} Give --tuning to replace that file.", err=True)
        return
    builds = {role: entry.build_id for role, entry in bundle.entries.items()}
    stale = sum(builds.get(_role(Config(k.op, k.weights, k.arch))) != tuned[k].build for k in tuned)
    if stale:
        click.echo(f"Warning: {stale} of {len(tuned)} tuned choices fit no library in this bundle.", err=True)


def _warn_of_unlisted_files(bundle: manifest.Manifest) -> None:
    """A lost manifest takes the hashes with it, so nothing vouches for the files that were not rebuilt."""
    patterns = [writer.path_of(manifest.TUNING), *(writer.path_of(f"{arch}/*") for arch in TARGETS)]
    found = {str(path.relative_to(bundle.folder)) for each in patterns for path in bundle.folder.glob(each)}
    if unlisted := sorted(found - {entry.path for entry in bundle.entries.values()}):
        click.echo(
            f"Warning: not in the manifest, and unused until added again: {', '.join(unlisted)}", err=True
        )


def _role(config: Config) -> str:
    return manifest.library_role(config.arch, config.name)
