"""The release's version. It repeats that of Cargo.toml, because reading package metadata delays startup."""

VERSION = "0.1.0"
