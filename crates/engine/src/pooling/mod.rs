//! Requests to pooling models: embeddings, classification and scores.

mod input;
mod request;
