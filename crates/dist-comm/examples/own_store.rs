//! Processes form a world over a store of the user's own. Here that is one locked file; a
//! cluster's database would take its place.
//!
//! ```text
//! own_store FILE RANK SIZE     once for each rank, in any order
//! own_store FILE               checks the store against the promises of `Store`
//! ```

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use dist_comm::{Communicator, Op, Options};
use dist_rdzv::{Error, Result, Store, StoreExchange, conformance};

type Map = BTreeMap<String, Vec<u8>>;

struct OneFile(PathBuf);

impl OneFile {
    /// Reads the map, lets `edit` see or change it, and writes it back, all under the lock.
    fn edit<T>(&self, edit: impl FnOnce(&mut Map) -> T) -> Result<T> {
        let locked = || -> io::Result<T> {
            let mut options = File::options();
            options.read(true).write(true).create(true).truncate(false);
            // Ranks pass the job's key through the store.
            std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
            let (mut file, mut old) = (options.open(&self.0)?, Vec::new());
            file.lock()?;
            let mut map = match file.read_to_end(&mut old)? {
                0 => Map::new(),
                _ => postcard::from_bytes(&old).map_err(io::Error::other)?,
            };
            let result = edit(&mut map);
            let new = postcard::to_stdvec(&map).map_err(io::Error::other)?;
            if new != old {
                file.rewind()?;
                file.write_all(&new)?;
                file.set_len(new.len() as u64)?;
            }
            Ok(result)
        };
        locked().map_err(|cause| Error::io(format!("using {}", self.0.display()), cause))
    }
}

impl Store for OneFile {
    fn set(&mut self, key: &str, value: &[u8], _: Instant) -> Result<()> {
        self.edit(|map| drop(map.insert(key.into(), value.into())))
    }

    fn get(&mut self, key: &str, _: Instant) -> Result<Option<Vec<u8>>> {
        self.edit(|map| map.get(key).cloned())
    }

    fn wait(&mut self, keys: &[String], deadline: Instant) -> Result<()> {
        while let Some(key) = self.edit(|map| keys.iter().find(|&key| !map.contains_key(key)))? {
            if Instant::now() >= deadline {
                return Err(Error::Timeout(format!("key {key:?}")));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    fn add(&mut self, key: &str, amount: i64, _: Instant) -> Result<i64> {
        let sum = self.edit(|map| {
            let text = map.entry(key.into()).or_insert_with(|| b"0".into());
            let sum = str::from_utf8(text).ok()?.parse::<i64>().ok()?.checked_add(amount)?;
            *text = sum.to_string().into();
            Some(sum)
        })?;
        sum.ok_or_else(|| Error::Invalid(format!("cannot add to key {key:?}")))
    }

    fn compare_set(
        &mut self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
        _: Instant,
    ) -> Result<Vec<u8>> {
        self.edit(|map| match map.get(key).cloned().unwrap_or_default() {
            current if current != expected => current,
            _ => map.entry(key.into()).insert_entry(desired.into()).get().clone(),
        })
    }

    fn delete(&mut self, key: &str, _: Instant) -> Result<bool> {
        self.edit(|map| map.remove(key).is_some())
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [file] => {
            conformance::check_store(|| OneFile(file.into()));
            println!("the store conforms");
        }
        [file, rank, size] => {
            let (store, deadline) =
                (OneFile(file.into()), Instant::now() + Duration::from_secs(60));
            // `fresh` keeps this run apart from whatever earlier ones left in the file.
            let mut exchange =
                StoreExchange::fresh(store, "demo", rank.parse()?, size.parse()?, deadline)?;
            let world = Communicator::join(&mut exchange, Options::default().deadline(deadline))?;
            let mut sum = [world.rank() + 1];
            world.all_reduce(&mut sum, Op::Sum)?;
            println!("joined as rank {} of {}, sum {}", world.rank(), world.size(), sum[0]);
        }
        _ => return Err("usage: own_store FILE [RANK SIZE]".into()),
    }
    Ok(())
}
