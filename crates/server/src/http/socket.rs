//! The socket that the server listens on: TCP, or a Unix domain socket.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};
use tokio::io::{AsyncRead, AsyncWrite};

const BACKLOG: i32 = 4096;

/// A bound socket. Clients wait in its backlog until the server has started.
pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, SocketFile),
}

/// Removes a Unix domain socket's file when it is dropped.
pub struct SocketFile {
    path: PathBuf,
    metadata: Metadata,
}

pub(super) enum AsyncListener {
    Tcp(tokio::net::TcpListener),
    Unix(tokio::net::UnixListener, SocketFile),
}

pub(super) trait Stream: AsyncRead + AsyncWrite + AsFd + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + AsFd + Unpin + Send> Stream for S {}

impl Listener {
    pub fn bind_tcp(host: &str, port: u16) -> Result<Self, String> {
        let host = host.trim_matches(['[', ']']);
        match TcpListener::bind((host, port)) {
            Ok(listener) => Ok(Self::Tcp(listener)),
            Err(cause) if cause.kind() == ErrorKind::AddrInUse => Err(format!(
                "port {port} on {host} is already in use; stop what listens there, or choose \
                 another --port"
            )),
            Err(cause) => Err(format!(
                "cannot listen on {host:?}, port {port} ({cause}); check --host and --port"
            )),
        }
    }

    /// Replaces a socket that nothing listens on. The file's permissions follow the umask.
    pub fn bind_unix(path: &Path) -> Result<Self, String> {
        let name = path.display();
        let failed = |cause: io::Error| {
            format!(
                "cannot listen on {name} ({cause}); give --uds a short path in a folder that you \
                 may write to"
            )
        };
        if let Ok(existing) = fs::symlink_metadata(path) {
            if !existing.file_type().is_socket() {
                return Err(format!(
                    "{name} exists and is not a socket; give --uds another path"
                ));
            }
            if !is_stale(path).map_err(failed)? {
                return Err(format!(
                    "{name} is already in use; stop what listens there, or give --uds another path"
                ));
            }
            fs::remove_file(path).map_err(failed)?;
        }
        let listener = UnixListener::bind(path).map_err(failed)?;
        let file = SocketFile {
            path: path.into(),
            metadata: fs::symlink_metadata(path).map_err(failed)?,
        };
        Ok(Self::Unix(listener, file))
    }

    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Tcp(listener) => listener
                .local_addr()
                .is_ok_and(|address| address.ip().to_canonical().is_loopback()),
            Self::Unix(..) => false,
        }
    }

    pub(super) fn into_async(self) -> io::Result<AsyncListener> {
        Ok(match self {
            Self::Tcp(listener) => {
                prepare(&listener)?;
                AsyncListener::Tcp(listener.try_into()?)
            }
            Self::Unix(listener, file) => {
                prepare(&listener)?;
                AsyncListener::Unix(listener.try_into()?, file)
            }
        })
    }
}

fn prepare(listener: impl AsFd) -> io::Result<()> {
    // Listening again replaces the short backlog of the standard library.
    rustix::net::listen(&listener, BACKLOG).ok();
    Ok(rustix::io::ioctl_fionbio(&listener, true)?)
}

/// Whether the process that made a socket has ended.
fn is_stale(path: &Path) -> io::Result<bool> {
    let probe = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None)?;
    // A blocking connect would wait for a server whose backlog is full.
    rustix::io::ioctl_fionbio(&probe, true)?;
    match rustix::net::connect(&probe, &SocketAddrUnix::new(path)?) {
        Err(Errno::CONNREFUSED) => Ok(true),
        Ok(()) | Err(Errno::AGAIN | Errno::PROTOTYPE) => Ok(false),
        Err(other) => Err(other.into()),
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // The path may have gone to another file, such as the next server's socket.
        let identity = |file: &Metadata| (file.dev(), file.ino(), file.file_type());
        let current = fs::symlink_metadata(&self.path);
        if current.is_ok_and(|current| identity(&current) == identity(&self.metadata)) {
            fs::remove_file(&self.path).ok();
        }
    }
}

impl AsyncListener {
    pub async fn accept(&self) -> io::Result<Box<dyn Stream>> {
        match self {
            Self::Tcp(listener) => {
                let (stream, _) = listener.accept().await?;
                stream.set_nodelay(true).ok();
                Ok(Box::new(stream))
            }
            Self::Unix(listener, _) => Ok(Box::new(listener.accept().await?.0)),
        }
    }

    /// Where a client finds `path`.
    pub fn describe(&self, scheme: &str, path: &str) -> io::Result<String> {
        Ok(match self {
            Self::Tcp(listener) => format!("{scheme}://{}{path}", listener.local_addr()?),
            Self::Unix(_, file) => {
                format!("{scheme}://localhost{path} on {}", file.path.display())
            }
        })
    }
}
