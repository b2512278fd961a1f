"""Writes one synthetic recording in every format that mcctl reads, using the standard Python writers.

    python tests/baseline/recording_files.py crates/recordings/tests/files

`cases.tsv` lists each file's flags, the reference array that it must equal, and its stimulus labels.
"""
# mypy: disable-error-code="import-untyped, import-not-found"

import gzip
import shutil
import sys
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import h5py
import hdf5storage
import numpy as np
import pandas as pd
import pynwb
from numpy.typing import NDArray
from scipy import io, sparse

ANGLES = np.array([0, 22.5, 135])
NAMES = ["car", "face", "house"]
ANGLE_LABELS, NAME_LABELS, INDEX_LABELS = "0,22.5,135", ",".join(NAMES), "0,1,2"
# The last stimulus is a blank, with no angle.
ANGLES_WITH_BLANK = np.array([0, 22.5, np.nan])
TRIAL_COUNT, UNIT_IDS = 5, [7, 9, 10, 23]
STIMULUS, TRIAL, NEURON = np.indices((len(ANGLES), TRIAL_COUNT, len(UNIT_IDS)))
CLEAN = ((7 * STIMULUS + TRIAL**2 + 3 * NEURON * TRIAL + NEURON) % 11).astype(float)
# Unequal numbers of trials, and one value missing.
RAGGED = np.where(TRIAL < TRIAL_COUNT - STIMULUS, CLEAN, np.nan)
RAGGED[0, 1, 2] = np.nan
STIMULUS_MATRICES = [matrix[: TRIAL_COUNT - stimulus] for stimulus, matrix in enumerate(RAGGED)]
# In a session the stimuli are interleaved.
SESSION = CLEAN.swapaxes(0, 1).reshape(-1, len(UNIT_IDS))
SESSION_ANGLES = np.tile(ANGLES, TRIAL_COUNT)
RNG = np.random.default_rng(0)

output_directory = Path(sys.argv[1])
cases: list[str] = []


def add_case(name: str, flags: str = "", labels: str = INDEX_LABELS, expected_name: str = "clean") -> Path:
    cases.append(f"{name}\t{flags}\t{expected_name}.npy\t{labels}\n")
    return output_directory / name


def create_cell_array(items: list[Any]) -> NDArray[Any]:
    array = np.empty((1, len(items)), dtype=object)
    for index, item in enumerate(items):
        array[0, index] = item
    return array


def write_numpy() -> None:
    np.save(add_case("clean.npy"), CLEAN)
    np.save(add_case("ragged.npy", expected_name="ragged"), RAGGED)
    np.save(add_case("rates.npy", expected_name="rates"), CLEAN / 8)
    np.save(add_case("spiked.npy", expected_name="spiked"), (CLEAN > 4).astype(float))
    np.save(add_case("bool.npy", expected_name="spiked"), CLEAN > 4)
    for dtype_code in ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]:
        np.save(add_case(f"{dtype_code}.npy"), np.asfortranarray(CLEAN.astype(f">{dtype_code}")))
    np.save(add_case("axes.npy", "--axes neuron,stimulus,trial"), CLEAN.transpose(2, 0, 1).copy())
    bins = np.stack([CLEAN + 1, CLEAN // 2, CLEAN - CLEAN // 2], axis=1)
    np.save(add_case("bins.npy", "--axes stimulus,time,trial,neuron --bins 1:3"), bins)
    np.save(add_case("matrix.npy", f"--labels {','.join(NAMES * TRIAL_COUNT)}", NAME_LABELS), SESSION)
    np.savez(add_case("stored.npz", labels=NAME_LABELS), counts=CLEAN, stimuli=NAMES, unit_ids=UNIT_IDS)
    np.savez_compressed(
        add_case("deflated.npz", labels=ANGLE_LABELS), counts=SESSION, orientation=SESSION_ANGLES
    )
    np.savez(
        output_directory / "blank.npz", counts=SESSION, orientation=np.tile(ANGLES_WITH_BLANK, TRIAL_COUNT)
    )
    np.savez(add_case("blank_axis.npz", labels="0,22.5,NaN"), counts=CLEAN, orientation=ANGLES_WITH_BLANK)
    np.savez(add_case("areas.npz", "--variable v1,v2"), v1=CLEAN[..., :3], v2=CLEAN[..., 3:])
    separate_arrays: dict[str, Any] = dict(zip(NAMES, STIMULUS_MATRICES, strict=True))
    np.savez(add_case("apart.npz", "--axes stimulus,trial,neuron", NAME_LABELS, "ragged"), **separate_arrays)


def write_matlab() -> None:
    per_stimulus = [(angle, matrix) for angle, matrix in zip(ANGLES, STIMULUS_MATRICES, strict=True)]
    mat_cases: dict[str, tuple[dict[str, Any], str, str, str]] = {
        "array": (
            {"counts": CLEAN, "monkey": "Ada", "rate": 30e3, "none": np.zeros((0, 0))},
            "",
            INDEX_LABELS,
            "clean",
        ),
        "logical": ({"spiked": CLEAN > 4}, "", INDEX_LABELS, "spiked"),
        "struct": (
            {
                "day": {
                    "v1": {"counts": SESSION.T.astype(np.int16)},
                    "shown": SESSION_ANGLES[None],
                    "eye": np.eye(2),
                }
            },
            "--variable day.v1.counts --labels shown --axes neuron,trial",
            ANGLE_LABELS,
            "clean",
        ),
        "cells": (
            {"counts": create_cell_array(STIMULUS_MATRICES), "stimuli": create_cell_array(NAMES)},
            "",
            NAME_LABELS,
            "ragged",
        ),
        "structs": (
            {"data": np.array([per_stimulus], dtype=[("angle", "O"), ("counts", "O")])},
            "",
            ANGLE_LABELS,
            "ragged",
        ),
    }
    for name, (variables, flags, labels, expected_name) in mat_cases.items():
        io.savemat(add_case(f"{name}_v5.mat", flags, labels, expected_name), variables)
        io.savemat(add_case(f"{name}_v7.mat", flags, labels, expected_name), variables, do_compression=True)
        path = add_case(f"{name}_v73.mat", flags, labels, expected_name)
        hdf5storage.savemat(str(path), variables, store_python_metadata=False, truncate_existing=True)
    fields = {name: {"counts": matrix} for name, matrix in zip(NAMES, STIMULUS_MATRICES, strict=True)}
    io.savemat(
        add_case("fields_v5.mat", "--axes stimulus,trial,neuron", NAME_LABELS, "ragged"), {"day": fields}
    )
    matrix, labels = sparse.csc_matrix(SESSION), NAME_LABELS
    io.savemat(add_case("sparse_v5.mat", labels=labels), {"counts": matrix, "stimulus": NAMES * TRIAL_COUNT})
    path = add_case("sparse_v73.mat", labels=ANGLE_LABELS)
    hdf5storage.savemat(
        str(path), {"angle": SESSION_ANGLES}, store_python_metadata=False, truncate_existing=True
    )
    with h5py.File(path, "a") as file:
        group = file.create_group("counts")
        group.attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=np.uint64(len(SESSION)))
        group.update(data=matrix.data, ir=matrix.indices.astype("u8"), jc=matrix.indptr.astype("u8"))


def write_hdf5() -> None:
    compact_properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    compact_properties.set_layout(h5py.h5d.COMPACT)
    storage_options: dict[str, dict[str, Any]] = {
        "plain": {},
        "compact": {"dcpl": compact_properties},
        "big": {"dtype": ">i2"},
        "half": {"dtype": "f2"},
        "chunked": {"chunks": (2, 2, 3)},
        "grown": {"chunks": (1, 2, 4), "maxshape": (3, None, 4)},
        "grown_twice": {"chunks": (2, 2, 4), "maxshape": (None, None, 4), "compression": "gzip"},
        "gzip": {"chunks": (2, 5, 4), "compression": "gzip", "shuffle": True, "fletcher32": True},
        "lzf": {"compression": "lzf", "shuffle": True},
    }
    for version in ["earliest", "latest"]:
        with h5py.File(output_directory / f"{version}.h5", "w", libver=version) as file:
            for name, settings in storage_options.items():
                file.create_dataset(f"day/{name}", data=CLEAN, **settings)
                add_case(f"{version}.h5", f"--variable day/{name}", NAME_LABELS)
            file["stimuli"], file["spiked"] = NAMES, CLEAN > 4
            references = [
                file.create_dataset(f"pieces/{index}", data=matrix).ref
                for index, matrix in enumerate(STIMULUS_MATRICES)
            ]
            file.create_dataset("references", data=references, dtype=h5py.ref_dtype)
            file["loop"] = h5py.SoftLink("/")
            add_case(f"{version}.h5", "--variable spiked", NAME_LABELS, "spiked")
            add_case(f"{version}.h5", "--variable references", NAME_LABELS, "ragged")
    path = add_case("groups.h5", "--axes stimulus,trial,neuron", "ori_0,ori_22.5,ori_135", "ragged")
    with h5py.File(path, "w", libver="latest") as file:
        for angle, matrix in zip(ANGLES, STIMULUS_MATRICES, strict=True):
            file[f"day/ori_{angle:g}/counts"] = matrix


def write_tables() -> None:
    def create_long_table(values: NDArray[np.float64]) -> Any:
        columns = {
            "stimulus": ANGLES[STIMULUS],
            "trial": TRIAL + 1,
            "neuron": np.take(UNIT_IDS, NEURON),
            "count": values,
        }
        return pd.DataFrame({name: column.ravel() for name, column in columns.items()})

    create_long_table(CLEAN).to_csv(add_case("long.csv", labels=ANGLE_LABELS), index=False, float_format="%g")
    create_long_table(RAGGED).dropna().sample(frac=1, random_state=0).to_csv(
        add_case("shuffled.csv", "", ANGLE_LABELS, "ragged")
    )
    create_long_table(CLEAN).drop(columns="trial").to_csv(
        add_case("no_trials.tsv", labels=ANGLE_LABELS), sep="\t", index=False
    )
    unstacked = create_long_table(RAGGED).set_index(["stimulus", "trial", "neuron"]).unstack()
    unstacked.to_csv(add_case("unstacked.csv", "", ANGLE_LABELS, "ragged"))
    german_csv = (
        create_long_table(CLEAN / 8).rename(columns=str.upper).to_csv(sep=";", decimal=",", index=False)
    )
    add_case("german.csv", "", ANGLE_LABELS, "rates").write_text(
        f"Tag 3, V1\n\n{german_csv};;;\n", "utf-8-sig", newline="\r\n"
    )
    flags = "--stimulus-column Reiz --trial-column Lauf --neuron-column Zelle --count-column Anzahl"
    create_long_table(CLEAN).to_csv(
        add_case("named.csv", flags, ANGLE_LABELS), header=flags.split()[1::2], index=False
    )

    wide_table = pd.DataFrame(SESSION, columns=[f"unit_{unit_id}" for unit_id in UNIT_IDS])
    wide_table.insert(0, "Orientation (deg)", SESSION_ANGLES)
    wide_table.to_csv(add_case("wide.csv", labels=ANGLE_LABELS), index=False, float_format="%g")
    extended_table = wide_table.assign(
        trial=range(len(wide_table)), time_s=np.arange(len(wide_table)) * 1.5, monkey="Ada", contrast=1
    )
    extended_table[::-1].to_csv(add_case("extras.csv", labels=ANGLE_LABELS))
    wide_table.to_csv(add_case("utf16.txt", labels=ANGLE_LABELS), sep="\t", index=False, encoding="utf-16")
    wide_table.to_csv(add_case("r.txt", labels=ANGLE_LABELS), sep=" ", index_label=False, quoting=2)
    header = "Monkey Ada, day 3\norientation n0 n1 n2 n3"
    np.savetxt(add_case("savetxt.txt", labels=ANGLE_LABELS), wide_table, fmt="%g", header=header)
    indexed = pd.concat(map(pd.DataFrame, RAGGED), keys=NAMES, names=["stimulus", "trial"])
    indexed.to_csv(add_case("indexed.csv", "", NAME_LABELS, "ragged"), na_rep="NA")
    flags = f"--labels {','.join(NAMES * TRIAL_COUNT)}"
    np.savetxt(add_case("bare.txt", flags, NAME_LABELS), SESSION)
    pd.DataFrame(SESSION).to_csv(add_case("numbered.csv", flags, NAME_LABELS), index=False)
    transposed = pd.DataFrame(SESSION.T, index=pd.Index(UNIT_IDS, name="unit"), columns=NAMES * TRIAL_COUNT)
    transposed.to_csv(add_case("turned.csv", "--axes neuron,trial", NAME_LABELS))


def write_nwb() -> None:
    nwb = pynwb.NWBFile("synthetic", "synthetic", datetime(2020, 1, 1, tzinfo=timezone.utc))
    probe = nwb.create_electrode_group("probe", "", "V1", nwb.create_device("probe"))
    for index in range(len(UNIT_IDS)):
        nwb.add_electrode(group=probe, location="V1", rel_x=16.0 * (index % 2), rel_y=20.0 * index)
    flashes = nwb.create_time_intervals("flashes", "the same trials, begun early")
    for name in ["picture", "cue_time"]:
        flashes.add_column(name, name)
    nwb.add_trial_column("orientation", "degrees")
    nwb.add_trial_column("correct", "whether the animal was right")
    start_times = 1.1 * np.arange(1, len(SESSION) + 2)
    # The last trial is marked invalid.
    for trial, start_time in enumerate(start_times):
        nwb.add_trial(
            start_time,
            start_time + 0.5,
            orientation=ANGLES[trial % 3],
            correct=trial % 2 == 0,
            tags=["a", "b"],
        )
        flashes.add_row(
            start_time=start_time - 0.3,
            stop_time=start_time + 0.6,
            picture=NAMES[trial % 3],
            cue_time=start_time + 0.1,
        )
    nwb.add_invalid_time_interval(start_times[-1] + 0.2, start_times[-1] + 0.3)
    is_observed = np.isfinite(RAGGED).swapaxes(0, 1).reshape(SESSION.shape)
    for index, unit_id in enumerate(UNIT_IDS):
        # Each window's first spike is exactly at its start, and an extra spike is exactly at its end.
        counts = [*SESSION[:, index].astype(int), 3]
        spike_times = np.concatenate(
            [
                start_time + np.linspace(0, 0.5, count + 1)[::-1] if count else [start_time + 0.5]
                for start_time, count in zip(start_times, counts, strict=True)
            ]
        )
        observed_intervals = [
            [start_time, start_time + 0.5] for start_time in start_times[[*is_observed[:, index], True]]
        ]
        nwb.add_unit(
            spike_times=RNG.permutation(spike_times),
            obs_intervals=observed_intervals,
            electrodes=[index],
            id=unit_id,
        )
    with pynwb.NWBHDF5IO(add_case("session.nwb", "", ANGLE_LABELS, "ragged"), "w") as file:
        file.write(nwb, cache_spec=False)
    add_case("session.nwb", "--intervals flashes --align cue_time --window -0.1:0.4", NAME_LABELS, "ragged")
    with h5py.File(
        shutil.copy(output_directory / "session.nwb", output_directory / "blank.nwb"), "a"
    ) as file:
        file["intervals/trials/orientation"][:] = np.resize(ANGLES_WITH_BLANK, len(start_times))


def write_invalid_files() -> None:
    with h5py.File(output_directory / "terabyte.h5", "w") as file:
        file.create_dataset("counts", shape=(10**4, 10**5, 10**3), dtype="f8", chunks=(1, 10, 10))
    io.savemat(output_directory / "terabyte.mat", {"counts": sparse.csc_matrix((2 * 10**9, 100))})
    with open(output_directory / "terabyte.npy", "wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**4, 10**5, 10**3)}
        np.lib.format.write_array_header_1_0(file, header)
    np.save(output_directory / "pickled.npy", create_cell_array(STIMULUS_MATRICES))
    np.save(output_directory / "complex.npy", CLEAN.astype(np.complex64))
    np.save(output_directory / "infinite.npy", np.where(CLEAN == 10, np.inf, CLEAN))
    # The expected output of `write_mat`, except for the header.
    arrays = {"single": (CLEAN / 8).astype("f4"), "double": RAGGED, "bytes": CLEAN.astype("u1")}
    io.savemat(output_directory / "written.mat", {**arrays, "whole": np.array([-1, 2**40])})


output_directory.mkdir(parents=True, exist_ok=True)
for write_files in [write_numpy, write_matlab, write_hdf5, write_tables, write_nwb, write_invalid_files]:
    write_files()
(output_directory / "cases.tsv").write_text("".join(cases))
# HDF5 files are mostly padding.
for path in [
    *output_directory.glob("*.nwb"),
    *output_directory.glob("*.h5"),
    *output_directory.glob("*_v73.mat"),
]:
    path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
    path.unlink()
