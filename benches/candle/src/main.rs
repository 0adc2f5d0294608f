//! Loads a Llama with random weights on candle, decodes greedily, and prints what that took.
//!
//! It knows nothing of gpurt. The benchmark rows `run/candle-*` start it plainly and under
//! `gpurt run`, and compare.
//!
//! ```text
//! candle-llama make FILE             writes the weights: 2 GiB, in TinyLlama's shape
//! candle-llama run FILE [keep-pool]  prints one `name value` line for each result
//! ```
//!
//! `keep-pool` has the driver's pool keep its free memory, which is the best that a program can do
//! with the driver alone.

use std::error::Error;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::time::Instant;

use candle_core::cuda::cudarc::driver::sys;
use candle_core::{D, DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Config, Llama};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const PROMPT_TOKENS: u32 = 512;
const NEW_TOKENS: usize = 96;

fn config() -> Config {
    Config {
        hidden_size: 2048,
        intermediate_size: 5632,
        num_hidden_layers: 22,
        num_key_value_heads: 4,
        ..Config::config_7b_v2(false)
    }
}

/// The name and shape of each weight.
fn weights(config: &Config) -> Vec<(String, Vec<usize>)> {
    let (hidden, inner) = (config.hidden_size, config.intermediate_size);
    let keys = hidden / config.num_attention_heads * config.num_key_value_heads;
    let mut all = vec![
        ("model.embed_tokens.weight".to_owned(), vec![config.vocab_size, hidden]),
        ("lm_head.weight".to_owned(), vec![config.vocab_size, hidden]),
        ("model.norm.weight".to_owned(), vec![hidden]),
    ];
    for layer in 0..config.num_hidden_layers {
        let parts = [
            ("self_attn.q_proj", vec![hidden, hidden]),
            ("self_attn.k_proj", vec![keys, hidden]),
            ("self_attn.v_proj", vec![keys, hidden]),
            ("self_attn.o_proj", vec![hidden, hidden]),
            ("mlp.gate_proj", vec![inner, hidden]),
            ("mlp.up_proj", vec![inner, hidden]),
            ("mlp.down_proj", vec![hidden, inner]),
            ("input_layernorm", vec![hidden]),
            ("post_attention_layernorm", vec![hidden]),
        ];
        all.extend(
            parts.map(|(name, shape)| (format!("model.layers.{layer}.{name}.weight"), shape)),
        );
    }
    all
}

/// Writes a safetensors file of bf16. Norms are 1, and the rest have a random sign and a size
/// from 1/128 to 1/32, so that the tokens depend on every weight.
fn make(path: &str) -> Result<()> {
    let weights = weights(&config());
    let (mut entries, mut offset) = (Vec::new(), 0);
    for (name, shape) in &weights {
        let end = offset + 2 * shape.iter().product::<usize>();
        entries.push(format!(
            r#""{name}":{{"dtype":"BF16","shape":{shape:?},"data_offsets":[{offset},{end}]}}"#
        ));
        offset = end;
    }
    let header = format!("{{{}}}", entries.join(","));
    let header = format!("{header:width$}", width = header.len().next_multiple_of(8));
    let mut file = BufWriter::with_capacity(8 << 20, File::create(path)?);
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(header.as_bytes())?;
    let mut state = 0x9e37_79b9_7f4a_7c15_u64;
    for (_, shape) in &weights {
        for _ in 0..shape.iter().product::<usize>() / 4 {
            state ^= state << 13;
            state ^= state >> 7;
            state ^= state << 17;
            let four = match shape.len() {
                1 => 0x3f80_3f80_3f80_3f80,
                _ => state & 0x80ff_80ff_80ff_80ff | 0x3c00_3c00_3c00_3c00,
            };
            file.write_all(&four.to_le_bytes())?;
        }
    }
    Ok(file.flush()?)
}

fn keep_pool() -> Result<()> {
    let (mut pool, mut all) = (std::ptr::null_mut(), u64::MAX);
    let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: both pointers are to values of the types that the calls expect.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&raw mut pool, 0).result()?;
        sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut all).cast()).result()?;
    }
    Ok(())
}

/// The tokens that follow the prompt, the last logits' checksum, and the median seconds for a token.
fn generate(model: &Llama, config: &Config, device: &Device) -> Result<(Vec<u32>, u32, f64)> {
    let mut cache = Cache::new(true, DType::BF16, config, device)?;
    let mut input: Vec<u32> = (0..PROMPT_TOKENS).map(|index| index * 61 % 32000).collect();
    let (mut tokens, mut times, mut position, mut last) = (Vec::new(), Vec::new(), 0, None);
    for _ in 0..=NEW_TOKENS {
        let start = Instant::now();
        let logits =
            model.forward(&Tensor::new(&input[..], device)?.unsqueeze(0)?, position, &mut cache)?;
        let token = logits.squeeze(0)?.argmax(D::Minus1)?.to_scalar::<u32>()?;
        times.push(start.elapsed().as_secs_f64());
        position += input.len();
        input = vec![token];
        tokens.push(token);
        last = Some(logits);
    }
    let logits = last.ok_or("no step ran")?.flatten_all()?.to_vec1::<f32>()?;
    let checksum = logits.iter().fold(0u32, |sum, logit| sum.rotate_left(5) ^ logit.to_bits());
    let steps = &mut times[1..];
    steps.sort_by(f64::total_cmp);
    Ok((tokens, checksum, steps[steps.len() / 2]))
}

fn run(path: &str, keep: bool) -> Result<()> {
    let config = config();
    let start = Instant::now();
    let device = Device::new_cuda(0)?;
    if keep {
        keep_pool()?;
    }
    println!("start_seconds {}", start.elapsed().as_secs_f64());

    let start = Instant::now();
    // SAFETY: nothing changes the file meanwhile.
    let weights = unsafe { VarBuilder::from_mmaped_safetensors(&[path], DType::BF16, &device) }?;
    let model = Llama::load(weights.clone(), &config)?;
    device.synchronize()?;
    println!("load_seconds {}", start.elapsed().as_secs_f64());
    drop(weights);
    println!("load_and_unmap_seconds {}", start.elapsed().as_secs_f64());

    let (tokens, checksum, seconds) = generate(&model, &config, &device)?;
    println!("token_seconds {seconds}");
    println!("tokens {tokens:?} {checksum:08x}");
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["make", path] => make(path),
        ["run", path] => run(path, false),
        ["run", path, "keep-pool"] => run(path, true),
        _ => Err("usage: candle-llama make FILE | run FILE [keep-pool]".into()),
    }
}
