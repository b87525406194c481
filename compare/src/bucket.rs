//! The object that the S3 row loads.

use std::path::Path;

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{Attribute, Attributes, GetOptions, ObjectStore};
use tokio::runtime::Runtime;

pub struct Object {
    runtime: Runtime,
    store: AmazonS3,
    path: object_store::path::Path,
}

impl Object {
    pub fn new(url: &str) -> Result<Self> {
        let path = url.splitn(4, '/').nth(3).context("expected s3://bucket/path")?.into();
        let store = AmazonS3Builder::from_env().with_url(url).build()?;
        Ok(Self { runtime: Runtime::new()?, store, path })
    }

    /// SeaweedFS gzips what it stores, unless that is an image. S3 does not, and inflating would be
    /// most of what the row measures.
    pub fn upload(&self, file: &Path) -> Result<()> {
        let kind = Attributes::from_iter([(Attribute::ContentType, "image/png")]);
        let put = self.store.put_opts(&self.path, std::fs::read(file)?.into(), kind.into());
        Ok(self.runtime.block_on(put).map(drop)?)
    }

    /// One ranged request.
    pub fn read_at(&self, offset: usize, mut out: &mut [u8]) -> Result<()> {
        let range = GetOptions::new().with_range(Some(offset as u64..(offset + out.len()) as u64));
        self.runtime.block_on(async {
            let mut body = self.store.get_opts(&self.path, range).await?.into_stream();
            while let Some(bytes) = body.try_next().await? {
                std::io::Write::write_all(&mut out, &bytes)?;
            }
            Ok(())
        })
    }
}
