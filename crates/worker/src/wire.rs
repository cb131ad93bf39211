//! The messages between the server and its children. Both are the same build, so there is no
//! version.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A worker's resource usage so far.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct UsageReport {
    pub cpu_time: Duration,
    pub memory: usize,
    /// The size of the reply that follows. Absent while the child is still at work.
    pub reply_bytes: Option<usize>,
}

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    postcard::to_stdvec(message).map_err(io::Error::other)
}

pub fn decode<T: DeserializeOwned>(frame: &[u8]) -> io::Result<T> {
    postcard::from_bytes(frame).map_err(io::Error::other)
}

pub fn write_frame(socket: &UnixStream, frame: &[u8]) -> io::Result<()> {
    for mut rest in [&frame.len().to_le_bytes(), frame] {
        while !rest.is_empty() {
            // A program that embeds the engine may not ignore SIGPIPE.
            let written = retry_on_intr(|| rustix::net::send(socket, rest, SendFlags::NOSIGNAL))?;
            rest = &rest[written..];
        }
    }
    Ok(())
}

pub fn read_frame(mut socket: &UnixStream) -> io::Result<Vec<u8>> {
    let mut len = [0; size_of::<usize>()];
    socket.read_exact(&mut len)?;
    let mut frame = vec![0; usize::from_le_bytes(len)];
    socket.read_exact(&mut frame)?;
    Ok(frame)
}

pub fn send_socket(channel: &UnixStream, socket: &UnixStream) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let descriptors = [socket.as_fd()];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    retry_on_intr(|| {
        rustix::net::sendmsg(
            channel,
            &[IoSlice::new(&[0])],
            &mut control,
            SendFlags::NOSIGNAL,
        )
    })?;
    Ok(())
}

pub fn receive_socket(channel: &UnixStream) -> io::Result<UnixStream> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    retry_on_intr(|| {
        rustix::net::recvmsg(
            channel,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::empty(),
        )
    })?;
    if let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next()
        && let Some(descriptor) = descriptors.next()
    {
        return Ok(descriptor.into());
    }
    Err(io::ErrorKind::UnexpectedEof.into())
}
