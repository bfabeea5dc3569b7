//! A binary of its own, since its child holds a copy of every descriptor of the process.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;

use tandem_link::{JoinDeadline, PrivateListener, Request};

#[test]
fn the_last_end_removes_the_path_while_a_child_still_holds_the_socket() {
    let folder = tempfile::tempdir().unwrap();
    let [path, private] = ["link", "private"].map(|name| folder.path().join(name));
    let join =
        |()| tandem_link::join(&path, Request::default(), JoinDeadline::new(None, &[])).unwrap();
    let holders = ([(); 2].map(join), PrivateListener::bind(&private).unwrap());
    let (mut parent, mut child) = UnixStream::pair().unwrap();
    let mut command = std::process::Command::new("true");
    // SAFETY: it only writes and reads, which is safe between fork and exec.
    unsafe {
        command.pre_exec(move || child.write_all(&[0]).and_then(|()| child.read_exact(&mut [0])))
    };
    let spawner = std::thread::spawn(move || command.status());
    parent.read_exact(&mut [0]).unwrap();
    drop(holders);
    parent.write_all(&[0]).unwrap();
    assert!(spawner.join().unwrap().unwrap().success());
    assert_eq!([path.exists(), private.exists()], [false; 2]);
}
