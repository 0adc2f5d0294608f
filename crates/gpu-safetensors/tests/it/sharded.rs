//! Folders and their indexes.

use gpu_safetensors::{Checkpoint, Fault, Heap};
use gpu_testkit::on_both;
use serde_json::json;

use crate::files::{Folder, Model, fault_of, fetch, mixed, on_host, reference};

const INDEX: &str = "model.safetensors.index.json";
const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];

/// Deals the tensors of `model` out to two shards in `folder`, and gives the text of their index.
pub(crate) fn write_shards(folder: &Folder, model: &Model) -> String {
    let mut map = serde_json::Map::new();
    for (first, shard) in SHARDS.into_iter().enumerate() {
        let part = Model::from_iter(model.clone().into_iter().skip(first).step_by(2));
        map.extend(part.keys().map(|name| (name.clone(), shard.into())));
        folder.write(shard, reference(&part, &[("format", "pt")]));
    }
    json!({"metadata": {"total_size": 1}, "weight_map": map}).to_string()
}

on_both! {
    fn a_folder_loads_by_its_index(rig) {
        let (folder, model, [stream], mut reports) = (Folder::new(), mixed(), rig.streams(), Vec::new());
        folder.write(INDEX, write_shards(&folder, &model));
        let checkpoint = Checkpoint::open(&folder.0)?;
        let loader = checkpoint.loader().progress(|done, total| reports.push((done, total)));
        assert!(fetch(loader.load(&*Heap::new(rig.device())?, &stream)?, &stream) == model);
        assert!(reports.is_sorted_by(|a, b| a < b) && reports.last().is_some_and(|last| last.0 == last.1));
    }
}

#[test]
#[cfg(unix)]
fn a_snapshot_of_links_into_a_cache_loads() {
    let (cache, model) = (Folder::new(), mixed());
    cache.write(INDEX, write_shards(&cache, &model));
    std::fs::create_dir_all(cache.join("snapshots/main")).unwrap();
    for (name, blob) in [INDEX, SHARDS[0], SHARDS[1]].into_iter().zip(["a", "b", "c"]) {
        std::fs::rename(cache.join(name), cache.join(blob)).unwrap();
        let link = cache.join("snapshots/main").join(name);
        std::os::unix::fs::symlink(format!("../../{blob}"), link).unwrap();
    }
    assert!(on_host(&cache.join("snapshots/main")).unwrap() == model);
}

#[test]
fn an_index_may_name_only_what_is_in_its_folder() {
    let folder = Folder::new();
    let outside = folder.write("outside", reference(&mixed(), &[]));
    folder.write("model/sub/inside", reference(&mixed(), &[]));
    let index = |shard: &str| {
        folder.write("model/i.json", format!("\u{feff}{}", json!({"weight_map": {"mask": shard}})))
    };
    for shard in ["../outside", "sub/../../outside", outside.to_str().unwrap(), "", "."] {
        assert_eq!(fault_of(&index(shard)), Fault::ShardOutsideFolder { shard: shard.to_owned() });
    }
    assert_eq!(Vec::from_iter(on_host(&index("./sub/inside")).unwrap().into_keys()), ["mask"]);
}

#[test]
fn a_shard_that_is_missing_cut_or_wrong_is_named() {
    let (folder, shard) = (Folder::new(), SHARDS[1].to_owned());
    let text = write_shards(&folder, &mixed());
    let index = folder.write(INDEX, text.replace("\"experts\"", "\"others\""));
    let tensor = "others".to_owned();
    assert_eq!(fault_of(&index), Fault::NotInShard { tensor, shard: shard.clone() });
    folder.write(INDEX, text);
    folder.write(&shard, [1, 0, 0]);
    let message = Checkpoint::open(&index).unwrap_err().to_string();
    assert!(message.contains(&format!("{shard}\": the file is cut short")), "{message}");
    std::fs::remove_file(folder.join(&shard)).unwrap();
    assert_eq!(fault_of(&index), Fault::MissingShard { shard });
    let settings = fault_of(&folder.write("config.json", r#"{"hidden_size": 64}"#)).to_string();
    assert!(settings.ends_with("open the model's folder"), "{settings}");
    assert!(fault_of(&folder.write(INDEX, "{}")).to_string().contains("`weight_map`"));
}

#[test]
fn a_folder_is_opened_only_if_its_checkpoint_is_plain() {
    let (folder, file) = (Folder::new(), reference(&mixed(), &[]));
    let refusal = || Checkpoint::open(&folder.0).unwrap_err().to_string();
    assert!(refusal().ends_with("holds no safetensors file or index"));
    let shard = folder.write(SHARDS[0], &file);
    assert!(refusal().ends_with("but no index"), "{}", refusal());
    std::fs::rename(shard, folder.join("a.safetensors")).unwrap();
    folder.write("._a.safetensors", "");
    assert!(Checkpoint::open(&folder.0).is_ok());
    folder.write("b.safetensors", &file);
    assert!(refusal().contains(r#"such as "a.safetensors" and "b.safetensors""#), "{}", refusal());
    folder.write("unet.safetensors.index.json", r#"{"weight_map": {"mask": "b.safetensors"}}"#);
    assert_eq!(Checkpoint::open(&folder.0).unwrap().entries().len(), 1);
    folder.write("model.safetensors", &file);
    assert_eq!(Checkpoint::open(&folder.0).unwrap().entries().len(), mixed().len());
}
