"""Writes one synthetic recording in formats with axis or unit metadata, or without per-trial counts.

    python tests/baseline/declared_files.py crates/recordings/tests/files/declared

It needs xarray, netCDF4, h5netcdf, pyarrow and tables, in addition to the packages in checks.txt.
Each row of `cases.tsv` has a file name, its flags, and either `=` with the expected array and labels, or `!`
with a substring of the expected error. The cases after an error use the flags that the error suggests.
"""
# mypy: disable-error-code="import-untyped, import-not-found"

import gzip
import pickle
import shutil
import sys
import zipfile
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import h5py
import hdf5storage
import numpy as np
import pandas as pd
import pynwb
import xarray as xr
from numpy.typing import NDArray
from pynwb import ophys
from scipy import io

RNG = np.random.default_rng(0)
ANGLES, NAMES = np.array([0, 45, 90, 135]), np.array(["a", "b", "c", "d"])
ANGLE_LABELS, NAME_LABELS, INDEX_LABELS = "0,45,90,135", "a,b,c,d", "0,1,2,3"
STIMULUS_COUNT, TRIAL_COUNT, NEURON_COUNT, BIN_COUNT = 4, 6, 3, 100
# Spikes in bins of 5 ms, by trial in the session, neuron and bin. The stimuli are interleaved.
RASTER = (RNG.random((STIMULUS_COUNT * TRIAL_COUNT, NEURON_COUNT, BIN_COUNT)) < 0.04).astype("u1")
SESSION_COUNTS = RASTER.sum(-1).astype(float)
SESSION_ANGLES, SESSION_NAMES = np.tile(ANGLES, TRIAL_COUNT), np.tile(NAMES, TRIAL_COUNT)
BIN_TIMES = np.arange(BIN_COUNT) * 0.005
SPIKE_TRIALS, SPIKE_NEURONS, SPIKE_BINS = RASTER.nonzero()
SPIKE_TIMES = BIN_TIMES[SPIKE_BINS] + 0.002
ONSETS = 10.0 + np.arange(len(SESSION_COUNTS))
UNIT_NAMES = [f"u{neuron}" for neuron in range(NEURON_COUNT)]

output_directory = Path(sys.argv[1])
cases: list[str] = []


def group_by_stimulus(session: NDArray[Any]) -> NDArray[np.float64]:
    return session.reshape(-1, STIMULUS_COUNT, session.shape[-1]).swapaxes(0, 1).astype(float)


CLEAN = group_by_stimulus(SESSION_COUNTS)
WITH_MISSING = np.where(np.indices(CLEAN.shape).sum(0) % 7 == 0, np.nan, CLEAN)
EXPECTED_ARRAYS = {
    "clean": CLEAN,
    "gapped": WITH_MISSING,
    "early": group_by_stimulus(RASTER[..., :40].sum(-1)),
    "first_half": CLEAN[:, :3],
    "ends": CLEAN[:, [0, 1, 5]],
    "first_neuron": CLEAN[..., :1],
    "two_neurons": CLEAN[..., :2],
}


def expect_values(
    file_name: str, flags: str = "", labels: str = ANGLE_LABELS, expected_name: str = "clean"
) -> Path:
    cases.append(f"{file_name}\t{flags}\t=\t{expected_name}.npy {labels}\n")
    return output_directory / file_name


def expect_error(file_name: str, flags: str, expected_message: str) -> Path:
    cases.append(f"{file_name}\t{flags}\t!\t{expected_message}\n")
    return output_directory / file_name


def create_cell_array(items: list[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    array = np.empty(len(items), dtype=object)
    for index, item in enumerate(items):
        array[index] = item
    return array.reshape(shape)


def write_netcdf() -> None:
    counts = xr.DataArray(CLEAN, {"orientation": ANGLES}, ["orientation", "trial", "neuron"], "counts")
    counts.transpose("trial", "neuron", "orientation").to_netcdf(expect_values("turned.nc"), engine="netcdf4")
    expect_values("turned.nc", "--axes trial,neuron,stimulus")
    expect_error("turned.nc", "--axes neuron,stimulus,trial", "contradicts the file")
    encoding = {"dtype": "i2", "scale_factor": 0.1, "add_offset": 3.3, "_FillValue": -99}
    counts.copy(data=WITH_MISSING).to_netcdf(
        expect_values("packed.nc", expected_name="gapped"), encoding={"counts": encoding}
    )
    coordinates = {"stimulus_id": ("presentation", SESSION_NAMES.astype("S")), "time": BIN_TIMES}
    assembly = xr.DataArray(RASTER, coordinates, ["presentation", "neuroid", "time"]).transpose(
        "neuroid", ...
    )
    assembly.to_netcdf(expect_values("assembly.nc", labels=NAME_LABELS), engine="h5netcdf")
    expect_values("assembly.nc", "--window 0:0.2", NAME_LABELS, "early")
    expect_error("assembly.nc", "--window 0:200", "select the bins by index with --bins")
    grid = xr.DataArray(
        CLEAN.reshape(2, 2, TRIAL_COUNT, NEURON_COUNT),
        {"orientation": [0, 90], "contrast": [1, 5]},
        ["orientation", "contrast", "repetition", "unit"],
    )
    grid.transpose("unit", ...).to_netcdf(expect_values("grid.nc", labels="0/1,0/5,90/1,90/5"))
    session_counts = xr.concat([counts, counts + 1], pd.Index(["mon", "tue"], name="session", dtype=object))
    session_counts.to_netcdf(expect_error("days.nc", "", "--by session"))
    expect_values("days.nc", "--by session=mon")
    xr.DataArray(SESSION_COUNTS, dims=["time", "neuron"]).to_netcdf(
        expect_error("frames.nc", "", "with --axes")
    )
    (counts * 2).assign_attrs(units="spikes/s").to_netcdf(expect_values("hertz.nc", "--window 0:0.5"))
    counts.to_netcdf(expect_error("classic.nc", "", "netCDF 3"), engine="scipy")
    with h5py.File(expect_values("labelled.h5", labels=INDEX_LABELS, expected_name="gapped"), "w") as file:
        encoded_counts = np.nan_to_num(WITH_MISSING, nan=-1).transpose(2, 0, 1)
        dataset = file.create_dataset("counts", data=encoded_counts, dtype="i1", fillvalue=-1)
        for dimension, label in zip(dataset.dims, ["cell", "condition", "repeat"], strict=True):
            dimension.label = label


def write_data_frames() -> None:
    wide_table = pd.DataFrame(SESSION_COUNTS, columns=UNIT_NAMES).assign(orientation=SESSION_ANGLES)
    named_table = wide_table.drop(columns="orientation").assign(stimulus=SESSION_NAMES)
    long_table = (
        wide_table.rename_axis("trial")
        .reset_index()
        .melt(["orientation", "trial"], var_name="unit", value_name="count")
    )
    wide_table.to_hdf(expect_values("fixed.h5"), key="counts")
    expect_values("fixed.h5", "--variable block0_values")
    named_table.to_hdf(expect_error("pickled.h5", "", 'format="table"'), key="counts")
    named_table.to_hdf(expect_values("table.h5", labels=NAME_LABELS), key="counts", format="table")
    categorical = named_table.astype({"stimulus": "category"})
    categorical.to_hdf(expect_values("categorical.h5", labels=NAME_LABELS), key="counts", format="table")
    series = long_table.set_index(["orientation", "trial", "unit"])["count"]
    series.to_hdf(expect_values("series.h5"), key="counts")
    series.unstack().to_hdf(expect_values("indexed.h5"), key="counts")
    for codec in ["snappy", "zstd", "gzip", "lz4"]:
        wide_table.to_parquet(expect_values(f"{codec}.parquet"), compression=codec, index=True)
    series.astype("f4").to_frame().to_parquet(expect_values("long.parquet"))
    spikes = pd.DataFrame({"trial": SPIKE_TRIALS, "unit": SPIKE_NEURONS, "spike_times": SPIKE_TIMES})
    spike_time_lists = (
        spikes.assign(orientation=SESSION_ANGLES[SPIKE_TRIALS])
        .groupby(["orientation", "trial", "unit"])
        .agg(list)
    )
    spike_time_lists.to_parquet(expect_error("lists.parquet", "", "--window"))
    expect_values("lists.parquet", "--window 0:0.2", expected_name="early")
    wide_table.to_feather(expect_error("frame.feather", "", "read_feather"))
    expect_error("frame.bin", "", "pickle").write_bytes(pickle.dumps([1, 2], protocol=4))
    expect_error("frame.data", "", "write.csv").write_bytes(gzip.compress(b"X\n\0\0\0\3\0\4\4\1", mtime=0))
    with zipfile.ZipFile(expect_error("frame.xlsx", "", "Excel"), "w") as archive:
        archive.writestr(zipfile.ZipInfo("[Content_Types].xml"), "")


def write_numpy() -> None:
    raster_axes = "--axes trial,neuron,time"
    np.savez_compressed(expect_error("raster.npz", "", raster_axes), data=RASTER, orientation=SESSION_ANGLES)
    expect_values("raster.npz", raster_axes)
    expect_values("raster.npz", "--bins 0:40", expected_name="early")
    timed_arrays: dict[str, Any] = {
        "data": RASTER.swapaxes(1, 2),
        "orientation": SESSION_ANGLES,
        "time_ms": BIN_TIMES * 1e3,
    }
    np.savez_compressed(expect_error("timed.npz", "", "--axes trial,time,neuron"), **timed_arrays)
    expect_values("timed.npz", "--window 0:0.2", expected_name="early")
    labels_flag = f"--labels {','.join(SESSION_NAMES)}"
    np.save(expect_error("binary.npy", "", raster_axes), RASTER)
    expect_values("binary.npy", f"{raster_axes} {labels_flag}", NAME_LABELS)
    np.savez(
        expect_error("turned.npz", "", "--axes neuron,trial"), counts=SESSION_COUNTS.T, angle=SESSION_ANGLES
    )
    expect_values("turned.npz", "--axes neuron,trial")
    np.savez(
        expect_values("dims.npz", labels=INDEX_LABELS), counts=CLEAN.T, dims=["neuron", "trial", "stimulus"]
    )

    events: dict[str, Any] = {"trial": SPIKE_TRIALS, "neuron": SPIKE_NEURONS, "orientation": SESSION_ANGLES}
    np.savez(expect_error("events.npz", "", "--window"), times=SPIKE_TIMES, **events)
    expect_values("events.npz", "--window 0:0.5")
    spike_samples = np.sort((ONSETS[SPIKE_TRIALS] + SPIKE_TIMES) * 30_000).round().astype("u8")
    np.save(expect_error("spike_times.npy", "", "spike times"), spike_samples[:, None])
    neurons = SPIKE_NEURONS[np.argsort(ONSETS[SPIKE_TRIALS] + SPIKE_TIMES, kind="stable")]
    sorted_spikes: dict[str, Any] = {
        "spike_times": spike_samples,
        "neuron": neurons,
        "trial_start": ONSETS,
        "angle": SESSION_ANGLES,
    }
    np.savez(expect_error("sorted.npz", "--window 0:0.5", "--clock-rate"), **sorted_spikes)
    expect_values("sorted.npz", "--window 0:0.5 --clock-rate 30000")
    padded_times = np.sort(np.where(RASTER[:, 0], BIN_TIMES + 0.002, np.nan))[:, :12]
    np.save(expect_error("padded_times.npy", "", "--axes trial,time"), padded_times)
    expect_values(
        "padded_times.npy", f"--axes trial,time --window 0:0.5 {labels_flag}", NAME_LABELS, "first_neuron"
    )

    zero_padded_counts = np.pad(CLEAN, [(0, 0), (0, 2), (0, 0)])
    np.save(expect_error("zero_padded.npy", "", "--zero-trials missing"), zero_padded_counts)
    expect_values("zero_padded.npy", "--zero-trials missing", INDEX_LABELS)
    np.savez(expect_values("rates.npz", "--window 0.1:0.6", INDEX_LABELS), firing_rates=2 * CLEAN)
    trial_days = np.repeat([1, 2], len(SESSION_COUNTS) // 2)
    np.savez(
        expect_error("days.npz", "", "--by day"), counts=SESSION_COUNTS, angle=SESSION_ANGLES, day=trial_days
    )
    expect_values("days.npz", "--by day=1", expected_name="first_half")
    expect_values("days.npz", "--ignore-column day")
    expect_error("clean.npy", "--window 0:1", "--window does not apply")
    expect_error("clean.npy", "--bins 0:2", "--bins does not apply")
    expect_error("clean.npy", "--variable counts", "--variable does not apply")


def write_matlab() -> None:
    angles, contrasts = np.meshgrid([0.0, 90.0], [1.0, 5.0], indexing="ij")
    # MATLAB orders cells column-major.
    grid = create_cell_array(list(CLEAN), (2, 2)).T.copy()
    variables = {
        "responses": grid,
        "angle": angles,
        "contrast": contrasts,
        "name": NAMES.astype(object).reshape(2, 2).T,
    }
    io.savemat(output_directory / "grid_v5.mat", variables)
    path = str(output_directory / "grid_v73.mat")
    hdf5storage.savemat(path, variables, store_python_metadata=False, truncate_existing=True)
    for name in ["grid_v5.mat", "grid_v73.mat"]:
        expect_values(name, "--variable responses --labels angle,contrast", "0/1,90/1,0/5,90/5")
        expect_values(name, "--variable responses --labels name", NAME_LABELS)
    rasters = [np.pad(raster, [(0, 0), (0, index)]) for index, raster in enumerate(RASTER)]
    trials = np.array(
        [list(zip(rasters, SESSION_NAMES, strict=True))], dtype=[("data", "O"), ("condition", "O")]
    )
    io.savemat(expect_error("trials.mat", "", "--axes trial,neuron,time"), {"D": trials}, do_compression=True)
    expect_error("trials.mat", "--axes trial,neuron,time", "--bins 0:100")
    expect_values("trials.mat", "--bins 0:100", NAME_LABELS)
    binned = RASTER.reshape(*SESSION_COUNTS.shape, 5, -1).sum(-1)
    cued_trials = np.array(
        [list(zip(binned, SESSION_NAMES, strict=True))], dtype=[("data", "O"), ("cue", "O")]
    )
    io.savemat(
        expect_error("cued.mat", "", "--axes trial,neuron,time"), {"D": cued_trials}, do_compression=True
    )
    expect_values("cued.mat", "--axes trial,neuron,time --labels cue", NAME_LABELS)
    spike_trains = [BIN_TIMES[bins > 0] + 0.002 for bins in RASTER.reshape(-1, BIN_COUNT)]
    spikes = {"data": create_cell_array(spike_trains, SESSION_COUNTS.shape), "angle": SESSION_ANGLES}
    io.savemat(expect_error("trains.mat", "", "--axes trial,neuron"), spikes, do_compression=True)
    expect_values("trains.mat", "--axes trial,neuron --window 0:0.2", expected_name="early")
    unit_structs = np.array(
        [[(spike_train,) for spike_train in list_spike_trains()]], dtype=[("spike_times", "O")]
    )
    io.savemat(
        expect_error("units.mat", "", "--window"),
        {"units": unit_structs, "onsets": ONSETS, "angle": SESSION_ANGLES},
    )
    expect_values("units.mat", "--window 0:0.2", expected_name="early")


def create_nwb(durations: NDArray[np.float64] | float = 0.5) -> Any:
    nwb = pynwb.NWBFile("synthetic", "synthetic", datetime(2020, 1, 1, tzinfo=timezone.utc))
    nwb.add_trial_column("orientation", "degrees")
    for start, stop, angle in zip(ONSETS, ONSETS + durations, SESSION_ANGLES, strict=True):
        nwb.add_trial(start, stop, orientation=angle)
    return nwb


def save_nwb(nwb: Any, path: Path) -> None:
    with pynwb.NWBHDF5IO(path, "w") as file:
        file.write(nwb, cache_spec=False)


def list_spike_trains(clock_rate: float = 1.0, end_time: float = np.inf) -> list[NDArray[np.float64]]:
    times = ONSETS[SPIKE_TRIALS] + SPIKE_TIMES
    return [
        times[(neuron == SPIKE_NEURONS) & (times < end_time)] * clock_rate for neuron in range(NEURON_COUNT)
    ]


def write_nwb_units() -> None:
    durations = 0.5 + np.arange(len(ONSETS)) / 100
    for name, nwb, spike_trains, error_fragment, suggested_flags, expected_name in [
        (
            "unequal.nwb",
            create_nwb(durations),
            list_spike_trains(),
            "--window 0:0.5",
            "--window 0:0.5",
            "clean",
        ),
        (
            "samples.nwb",
            create_nwb(),
            list_spike_trains(30_000),
            "--clock-rate",
            "--clock-rate 30000",
            "clean",
        ),
        (
            "ended.nwb",
            create_nwb(),
            list_spike_trains(end_time=22),
            "last spike",
            "--zero-trials missing",
            "first_half",
        ),
    ]:
        for spike_train in spike_trains:
            nwb.add_unit(spike_times=spike_train)
        save_nwb(nwb, expect_error(name, "", error_fragment))
        expect_values(name, suggested_flags, expected_name=expected_name)
    nwb = create_nwb()
    nwb.add_trial_column("tone", "", data=[[name] for name in SESSION_NAMES], index=True)
    nwb.add_trial_column("cue_time", "", data=[[onset - 0.25] for onset in ONSETS], index=True)
    units = pynwb.misc.Units(name="sorted")
    units.add_column("quality", "")
    for spike_train, quality in zip(list_spike_trains(), ["good", "mua", "noise"], strict=True):
        units.add_unit(spike_times=spike_train, quality=quality)
    nwb.create_processing_module("ecephys", "").add(units)
    save_nwb(nwb, expect_values("curated.nwb", expected_name="two_neurons"))
    expect_values(
        "curated.nwb", "--all-units --stimulus-column tone --align cue_time --window 0.25:0.75", NAME_LABELS
    )
    with h5py.File(shutil.copy(output_directory / "curated.nwb", output_directory / "rows.nwb"), "a") as file:
        for column in ["start_time", "stop_time", "orientation", "id"]:
            file[f"intervals/trials/{column}"] = file["intervals/trials"].pop(column)[:][None]
    expect_values("rows.nwb", "--all-units")


def write_nwb_series() -> None:
    frames = np.full((350, NEURON_COUNT), 9.0)
    for onset, raster in zip(ONSETS, RASTER, strict=True):
        frames[int(onset * 10) :][:5] = raster.reshape(NEURON_COUNT, 5, -1).sum(-1).T
    nwb = create_nwb()
    channel, device = ophys.OpticalChannel("green", "", 500.0), nwb.create_device("microscope")
    plane = nwb.create_imaging_plane("plane", channel, "", device, 920.0, "GCaMP", "V1")
    module = nwb.create_processing_module("ophys", "")
    rois = module.add(ophys.ImageSegmentation()).create_plane_segmentation("", plane, "rois")
    rois.add_column("iscell", "")
    for neuron in range(NEURON_COUNT):
        rois.add_roi(pixel_mask=[(neuron, 0, 1.0)], iscell=[float(neuron < 2), 0.5])
    region = rois.create_roi_table_region("", list(range(NEURON_COUNT)))
    raw_frames = (4 * frames + 8).astype("i2")
    module.add(
        ophys.RoiResponseSeries(
            "calcium", raw_frames, "a.u.", region, conversion=0.25, offset=-2.0, rate=10.0
        )
    )
    nwb.add_acquisition(pynwb.TimeSeries("binned", 10 * frames, "Hz", timestamps=np.arange(len(frames)) / 10))
    nwb.add_acquisition(pynwb.TimeSeries("summed", SESSION_COUNTS, "spikes", timestamps=ONSETS))
    save_nwb(nwb, expect_values("series.nwb", expected_name="two_neurons"))
    expect_values("series.nwb", "--all-units --window 0:0.2", expected_name="early")
    expect_values("series.nwb", "--variable acquisition/binned/data")
    expect_values("series.nwb", "--variable summed")
    expect_error("series.nwb", "--variable summed --window 0:0.2", "--window does not apply")


def write_nonstandard_names() -> None:
    """Writes files with nonstandard names, whose contents must be inferred from their structure."""
    for name, dimensions in [
        ("sized.nc", ["ncells", "ntrials", "n_stimuli"]),
        ("blocks.nc", ["unit", "block", "ori"]),
    ]:
        xr.DataArray(CLEAN.T, dims=dimensions).to_netcdf(expect_values(name, labels=INDEX_LABELS))
    odors = xr.DataArray(CLEAN.T, dims=["glomerulus", "sniff", "odorant"])
    odors.to_netcdf(expect_error("odors.nc", "", "with --axes"))
    expect_values("odors.nc", "--axes neuron,trial,stimulus", INDEX_LABELS)
    annotated_rates = xr.DataArray(2 * CLEAN, attrs={"long_name": "firing rate"})
    annotated_rates.to_netcdf(expect_values("described.nc", "--window 0:0.5", INDEX_LABELS))
    io.savemat(expect_values("unit.mat", "--window 0:0.5", INDEX_LABELS), {"data": 2 * CLEAN, "units": "Hz"})

    binned = RASTER.reshape(*SESSION_COUNTS.shape, 5, -1).sum(-1)
    reaches = np.array([list(zip(binned, SESSION_ANGLES, strict=True))], dtype=[("y", "O"), ("goal", "O")])
    io.savemat(
        expect_error("reaches.mat", "", "--axes trial,neuron,time"), {"R": reaches}, do_compression=True
    )
    expect_values("reaches.mat", "--axes trial,neuron,time --labels goal")
    neurons = np.array([[(counts,) for counts in CLEAN.transpose(2, 0, 1)]], dtype=[("counts", "O")])
    io.savemat(expect_error("neurons.mat", "", "--axes neuron,stimulus,trial"), {"neurons": neurons})
    expect_values("neurons.mat", "--axes neuron,stimulus,trial", INDEX_LABELS)
    labels_flag = f"--labels {','.join(SESSION_NAMES)}"
    np.savez(expect_error("binned.npz", "", "it has time bins"), spikes=binned, bin_size=0.1)
    expect_values("binned.npz", f"--axes trial,neuron,time {labels_flag}", NAME_LABELS)
    # One bin contains two spikes, and time is the middle axis.
    raster = RASTER.copy()
    raster[0, 0] = 0
    raster[0, 0, : int(SESSION_COUNTS[0, 0]) - 1] = 1
    raster[0, 0, 0] += 1
    np.save(expect_error("middle.npy", "", "--axes trial,time,neuron"), raster.swapaxes(1, 2))
    expect_values("middle.npy", f"--axes trial,time,neuron {labels_flag}", NAME_LABELS)
    np.save(expect_error("pairs.npy", "", "spike times"), np.stack([SPIKE_NEURONS, SPIKE_TIMES], 1))

    nwb = create_nwb()
    for spike_train in list_spike_trains():
        nwb.add_unit(spike_times=spike_train[(spike_train < ONSETS[8]) | (spike_train > ONSETS[20])])
    save_nwb(nwb, expect_error("gap.nwb", "", "12 of 24 trials are in a gap"))
    expect_values("gap.nwb", "--zero-trials missing", expected_name="ends")
    expect_error("gap.nwb", "--window 0:500", "specify it in seconds")


def main() -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, values in EXPECTED_ARRAYS.items():
        np.save(output_directory / f"{name}.npy", values)
    for write_files in [
        write_netcdf,
        write_data_frames,
        write_numpy,
        write_matlab,
        write_nwb_units,
        write_nwb_series,
        write_nonstandard_names,
    ]:
        write_files()
    (output_directory / "cases.tsv").write_text("".join(cases))
    # The large files are mostly padding, so they compress well.
    for path in [path for path in output_directory.iterdir() if path.stat().st_size > 4096]:
        if path.suffix not in [".tsv", ".gz"]:
            path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
            path.unlink()


if __name__ == "__main__":
    main()
