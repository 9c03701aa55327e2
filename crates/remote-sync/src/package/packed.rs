//! A package as bytes that can be stored: a line of JSON for each object, gzipped.

use std::io::{BufReader, Read, Write};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};

use super::parse::{Collector, MAX_JSON, Package};

impl Package {
    /// Gives `None` if that would take more than `limit` bytes.
    pub fn pack(&self, limit: usize) -> Option<Vec<u8>> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        for object in &self.objects {
            writeln!(encoder, "{}", object.json).ok()?;
            if encoder.get_ref().len() > limit {
                return None;
            }
        }
        encoder.finish().ok().filter(|packed| packed.len() <= limit)
    }

    pub fn unpack(packed: &[u8]) -> Result<Self, String> {
        let lines = BufReader::new(GzDecoder::new(packed).take(MAX_JSON.bytes_to_take()));
        let mut collector = Collector::default();
        for value in serde_json::Deserializer::from_reader(lines).into_iter() {
            collector.add_value(value.map_err(|error| error.to_string())?, "the copy")?;
        }
        Ok(collector.finish())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_package_comes_back_whole_or_not_at_all() {
        let package = Package::of_yaml(
            "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}, data: {a: \"yes\\n\\N${a}\"}}\n\
             ---\n{apiVersion: v1, kind: Namespace, metadata: {name: b}}",
        );
        let texts = |package: &Package| {
            package
                .objects
                .iter()
                .map(|object| object.json.clone())
                .collect::<Vec<_>>()
        };
        let packed = package.pack(1000).unwrap();
        assert_eq!(texts(&Package::unpack(&packed).unwrap()), texts(&package));
        assert!(Package::unpack(&packed[..packed.len() - 4]).is_err());
        assert_eq!(package.pack(packed.len() - 1), None);
    }
}
