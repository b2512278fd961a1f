//! Weight initialization and the checkpoint file format: safetensors, with PyTorch's tensor names and layout.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};
use mcctl_random::{RngKey, RngPurpose};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::network::{Network, Parameter};

/// Batch norm's step counter, which PyTorch's `load_state_dict` requires.
const STEP_COUNT_TENSOR_NAME: &str = "num_batches_tracked";
/// The prefixes that `DataParallel` and `torch.compile` add to every tensor name.
const WRAPPER_PREFIXES: [&str; 2] = ["module.", "_orig_mod."];

/// Returns Xavier-uniform weights, zero biases and identity batch norm, determined by `seed` and `fold`.
pub fn initialize_weights(network: &Network, seed: u64, fold: usize) -> Vec<f32> {
    let key = RngKey::new(seed, RngPurpose::InitialWeights).fold_in(fold);
    let mut weights = vec![0.0; network.value_count];
    let kernels = network.blocks.iter().map(|block| &block.kernel).chain([&network.head.weight]);
    for (layer_index, Parameter { shape, range, .. }) in kernels.enumerate() {
        let fan_sum = (shape[0] + shape[1]) * shape[2..].iter().product::<usize>();
        let (bound, key) = ((6.0 / fan_sum as f64).sqrt(), key.fold_in(layer_index));
        for (index, weight) in weights[range.clone()].iter_mut().enumerate() {
            *weight = (bound * key.uniform_signed(index as u64)) as f32;
        }
    }
    for block in &network.blocks {
        weights[block.scale.range.clone()].fill(1.0);
        weights[block.running_variance.range.clone()].fill(1.0);
    }
    weights
}

/// Serializes `weights`, in the layout of [`Network::list_parameters`]. `step_count` is the number of
/// optimizer steps taken, and `label` is stored as file metadata.
pub fn encode_weights(
    network: &Network,
    weights: &[f32],
    step_count: u64,
    label: Option<&str>,
) -> Result<Vec<u8>> {
    let (mut tensors, step_count_bytes) = (Vec::new(), step_count.to_le_bytes());
    for Parameter { name, shape, range } in network.list_parameters() {
        tensors.push((name.clone(), view_f32_tensor(shape, &weights[range.clone()])?));
    }
    for layer_index in 0..network.blocks.len() {
        tensors.push((
            format!("norm.{layer_index}.{STEP_COUNT_TENSOR_NAME}"),
            TensorView::new(Dtype::I64, Vec::new(), &step_count_bytes)?,
        ));
    }
    Ok(safetensors::serialize(tensors, label.map(create_metadata))?)
}

/// Parses a file from [`encode_weights`] or from PyTorch, which must contain exactly the parameters of
/// `network`. Accepts `f64`, `f32`, `f16` and `bf16` tensors.
pub fn decode_weights(network: &Network, bytes: &[u8]) -> Result<Vec<f32>> {
    let file = SafeTensors::deserialize(bytes)
        .context("not a valid safetensors file; in PyTorch, save one with safetensors.torch.save_file")?;
    let mut tensors = BTreeMap::new();
    for (name, tensor) in file.iter().filter(|(name, _)| !name.ends_with(STEP_COUNT_TENSOR_NAME)) {
        let name = WRAPPER_PREFIXES
            .iter()
            .cycle()
            .take(4)
            .fold(name, |name, prefix| name.trim_start_matches(prefix));
        ensure!(tensors.insert(name, tensor).is_none(), "duplicate tensor `{name}`");
    }
    let mut weights = vec![0.0; network.value_count];
    for Parameter { name, shape, range } in network.list_parameters() {
        let tensor =
            tensors.remove(name.as_str()).with_context(|| format!("the file has no tensor `{name}`"))?;
        ensure!(
            tensor.shape() == shape,
            "`{name}` has the shape {:?}, but the network requires {shape:?}",
            tensor.shape()
        );
        let values = read_f32_values(&tensor).with_context(|| format!("cannot read `{name}`"))?;
        ensure!(values.iter().all(|value| value.is_finite()), "`{name}` contains NaN or infinity");
        weights[range.clone()].copy_from_slice(&values);
    }
    if let Some(name) = tensors.keys().next() {
        bail!("unexpected tensor `{name}`: not a parameter of this network");
    }
    for Parameter { name, range, .. } in network.blocks.iter().map(|block| &block.running_variance) {
        ensure!(
            weights[range.clone()].iter().all(|&variance| variance >= 0.0),
            "`{name}` contains a negative variance"
        );
    }
    Ok(weights)
}

/// Serializes Adam's two moments and its step count. `label` is stored as file metadata.
pub fn encode_optimizer_state(
    [first_moment, second_moment]: [&[f32]; 2],
    step_count: u64,
    label: &str,
) -> Result<Vec<u8>> {
    let (shape, step_count_bytes) = ([first_moment.len()], step_count.to_le_bytes());
    let tensors = [
        ("first_moment", view_f32_tensor(&shape, first_moment)?),
        ("second_moment", view_f32_tensor(&shape, second_moment)?),
        ("steps", TensorView::new(Dtype::U64, Vec::new(), &step_count_bytes)?),
    ];
    Ok(safetensors::serialize(tensors, Some(create_metadata(label)))?)
}

/// The inverse of [`encode_optimizer_state`]: returns the two moments and the step count.
pub fn decode_optimizer_state(bytes: &[u8]) -> Result<([Vec<f32>; 2], u64)> {
    let file = SafeTensors::deserialize(bytes)?;
    let first_moment = read_f32_values(&file.tensor("first_moment")?)?;
    let second_moment = read_f32_values(&file.tensor("second_moment")?)?;
    Ok(([first_moment, second_moment], u64::from_le_bytes(file.tensor("steps")?.data().try_into()?)))
}

/// Uses a single key, because multiple keys are written in random order, which would change the file's hash.
fn create_metadata(label: &str) -> HashMap<String, String> {
    HashMap::from([("mcctl".into(), label.into())])
}

fn view_f32_tensor<'a>(shape: &[usize], values: &'a [f32]) -> Result<TensorView<'a>> {
    Ok(TensorView::new(Dtype::F32, shape.to_vec(), bytemuck::cast_slice(values))?)
}

fn read_f32_values(tensor: &TensorView) -> Result<Vec<f32>> {
    fn convert_elements<const N: usize>(bytes: &[u8], convert: fn([u8; N]) -> f32) -> Vec<f32> {
        bytes.as_chunks().0.iter().copied().map(convert).collect()
    }
    Ok(match tensor.dtype() {
        Dtype::F32 => convert_elements(tensor.data(), f32::from_le_bytes),
        Dtype::F64 => convert_elements(tensor.data(), |bytes| f64::from_le_bytes(bytes) as f32),
        Dtype::F16 => convert_elements(tensor.data(), |bytes| f16::from_le_bytes(bytes).into()),
        Dtype::BF16 => convert_elements(tensor.data(), |bytes| bf16::from_le_bytes(bytes).into()),
        dtype => bail!("expected a floating-point tensor, found {dtype}"),
    })
}
