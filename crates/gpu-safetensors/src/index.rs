//! Finding a folder's checkpoint, and reading the index of a sharded one.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use serde::Deserialize;

use crate::header::{MOST_HEADER_BYTES, open_regular, read_next};
use crate::json::{self, Members};
use crate::{Error, Fault, Result};

/// The file or index that stands for `folder`.
pub(crate) fn find_in(folder: &Path) -> Result<PathBuf> {
    let list = || -> io::Result<Vec<String>> {
        let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().into_string().ok());
        fs::read_dir(folder)?.map(name).filter_map(Result::transpose).collect()
    };
    let mut names = list().map_err(Error::io(folder))?;
    // Archives made on macOS hold a hidden "._" twin of every file.
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    // The order in which Hugging Face's libraries look.
    let usual = ["model.safetensors", "model.safetensors.index.json"];
    if let Some(name) = usual.iter().find(|&usual| names.iter().any(|name| name == usual)) {
        return Ok(folder.join(name));
    }
    let is_index = |name: &String| name.contains(".safetensors.index.") && name.ends_with(".json");
    let indexed = names.iter().any(is_index);
    names.retain(|name| if indexed { is_index(name) } else { name.ends_with(".safetensors") });
    match &names[..] {
        [only] if !is_one_of_several(only) => Ok(folder.join(only)),
        _ => Err(Error::NoSingleCheckpoint { folder: folder.to_owned(), found: names }),
    }
}

/// Whether a name is like `model-00001-of-00002.safetensors`. Such a file is only part of a model.
fn is_one_of_several(name: &str) -> bool {
    let count = name.rsplit_once("-of-").and_then(|(_, rest)| rest.split('.').next()?.parse().ok());
    count.is_some_and(|count: u64| count > 1)
}

/// The names of the shards, each with the tensors that the index at `path` puts there.
pub(crate) fn read(path: &Path) -> Result<BTreeMap<String, Vec<String>>> {
    let (file, bytes) = open_regular(path).map_err(Error::io(path))?;
    if bytes > MOST_HEADER_BYTES {
        return Err(Error::invalid(path)(Fault::TooLarge { bytes }));
    }
    parse(&read_next(&file, bytes).map_err(Error::io(path))?).map_err(Error::invalid(path))
}

fn parse(text: &[u8]) -> Result<BTreeMap<String, Vec<String>>, Fault> {
    #[derive(Deserialize)]
    #[serde(expecting = "an object with a `weight_map`")]
    struct Index {
        weight_map: Option<Members<String>>,
    }

    if text.starts_with(b"version https://git-lfs") {
        return Err(Fault::LfsPointer);
    }
    let index: Index = json::parse(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text))?;
    let format = "JSON with no `weight_map`, such as a model's settings: open the model's folder";
    let weight_map = index.weight_map.ok_or(Fault::OtherFormat { format })?;
    let mut shards = BTreeMap::<String, Vec<String>>::new();
    for (tensor, shard) in weight_map.members {
        if !stays_inside(&shard) {
            return Err(Fault::ShardOutsideFolder { shard });
        }
        shards.entry(shard).or_default().push(tensor);
    }
    Ok(shards)
}

/// Only the name is judged. A symbolic link may lead anywhere, as those in Hugging Face's cache do:
/// whoever made the folder put it there, and an index cannot make one.
fn stays_inside(shard: &str) -> bool {
    let mut parts =
        Path::new(shard).components().filter(|part| *part != Component::CurDir).peekable();
    parts.peek().is_some() && parts.all(|part| matches!(part, Component::Normal(_)))
}
