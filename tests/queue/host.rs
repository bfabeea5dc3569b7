//! `HostPeer` and `IvshmemPeer` as ends of a queue.

use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use tandem::queue::{Error, Policy, Poller, Queue};
use tandem::{Broker, ErrorKind, HostPeer, Ivshmem, IvshmemPeer, Link};

use crate::PATIENCE;
use crate::slow_server::SlowServer;

const NOW: Duration = Duration::ZERO;

fn pair(link: &Link) -> [HostPeer; 2] {
    [(); 2].map(|()| HostPeer::join(link).unwrap())
}

fn take(queue: &mut Queue, timeout: Duration) -> Result<Vec<u8>, Error> {
    queue.receive(&mut [0; 64], timeout).map(|message| message.to_vec())
}

/// Whether a thread of this process sleeps in the kernel, and its CPU time in hundredths of a
/// second. `None` once it has ended.
fn thread_state(thread: i32) -> Option<(bool, u64)> {
    let stat = std::fs::read_to_string(format!("/proc/self/task/{thread}/stat")).ok()?;
    let fields = Vec::from_iter(stat.rsplit_once(") ")?.1.split(' '));
    let [user, system] = [11, 12].map(|index| fields[index].parse::<u64>().unwrap());
    Some((fields[0] == "S", user + system))
}

/// Runs `call` in a thread, and runs `wake` only once that call is waiting. Fails if it returns
/// before then.
#[track_caller]
fn while_it_waits<T: Send>(call: impl FnOnce() -> T + Send, wake: impl FnOnce()) -> T {
    // An end that polls never sleeps. Nothing but its polling takes this much CPU time.
    const POLLING_TIME: u64 = 3;

    let caller_id = AtomicI32::new(0);
    std::thread::scope(|scope| {
        let caller = scope.spawn(|| {
            caller_id.store(nix::unistd::gettid().as_raw(), SeqCst);
            call()
        });
        let is_waiting = |(is_asleep, cpu_time)| is_asleep || cpu_time >= POLLING_TIME;
        let deadline = Instant::now() + PATIENCE;
        while !thread_state(caller_id.load(SeqCst)).is_some_and(is_waiting) {
            assert!(!caller.is_finished(), "the call returned without waiting");
            assert!(Instant::now() < deadline, "the call never began to wait");
            std::thread::yield_now();
        }
        wake();
        caller.join().unwrap()
    })
}

/// Whether the other end dies before a call begins, or while that call waits.
#[derive(Clone, Copy)]
enum Death {
    Before,
    During,
}

impl Death {
    #[track_caller]
    fn meets<T: Send>(self, call: impl FnOnce() -> T + Send, dying: impl Sized) -> T {
        match self {
            Self::Before => {
                drop(dying);
                call()
            }
            Self::During => while_it_waits(call, || drop(dying)),
        }
    }
}

#[test]
fn a_death_ends_a_blocked_call_once_and_a_successor_goes_on_where_it_stopped() {
    let policies = [Policy::Interrupts, Policy::Polling, Policy::default()];
    for (policy, death) in
        policies.into_iter().flat_map(|it| [(it, Death::Before), (it, Death::During)])
    {
        let link = Link::local();
        let [survivor, mortal] = pair(&link);
        let (mut ours, mut theirs) = (survivor.queue(3).unwrap(), mortal.queue(3).unwrap());
        ours.set_policy(policy);
        [b"one", b"two"].iter().for_each(|message| ours.send(*message, NOW).unwrap());
        assert_eq!(take(&mut theirs, NOW).unwrap(), b"one");
        assert_eq!(theirs.peek(NOW).unwrap().len(), 3);
        theirs.send(b"last words", NOW).unwrap();
        std::mem::forget(theirs);

        let calls = || [take(&mut ours, PATIENCE), take(&mut ours, PATIENCE)];
        let results = death.meets(calls, mortal);
        assert_eq!(results, [Ok(b"last words".to_vec()), Err(Error::PeerGone)]);

        let successor = HostPeer::join(&link).unwrap();
        let mut theirs = successor.queue(3).unwrap();
        assert_eq!(take(&mut theirs, NOW).unwrap(), b"two");
        assert_eq!(take(&mut ours, Duration::from_millis(3)), Err(Error::TimedOut));
        theirs.send(b"again", NOW).unwrap();
        assert_eq!(take(&mut ours, NOW).unwrap(), b"again");

        while ours.send(&[0; 1000], NOW).is_ok() {}
        let full = death.meets(|| ours.send(&[0; 1000], PATIENCE), theirs);
        assert_eq!(tandem::Error::from(full.unwrap_err()).kind(), ErrorKind::PeerGone);
    }
}

#[test]
fn the_largest_message_passes_at_any_offset() {
    let [one, other] = pair(&Link::local());
    let (mut sender, mut receiver) = (one.queue(7).unwrap(), other.queue(7).unwrap());
    let largest = sender.largest_message();
    assert_eq!(largest, (128 << 10) - 272);
    let lengths = [largest, 1, largest, largest / 2, largest, 0, largest];
    std::thread::scope(|scope| {
        scope.spawn(|| lengths.map(|length| sender.send(&vec![7; length], PATIENCE).unwrap()));
        for length in lengths {
            assert!(*receiver.receive(&mut vec![0; largest], PATIENCE).unwrap() == vec![7; length]);
        }
    });
    let too_large = Error::TooLarge { length: largest + 1, room: largest };
    assert_eq!(sender.reserve(largest + 1, NOW).err(), Some(too_large));
}

#[test]
fn one_poller_sleeps_on_queues_of_two_links_and_hears_of_a_death() {
    let ([near, far], [near_too, far_too]) = (pair(&Link::local()), pair(&Link::local()));
    let mut queues = [near.queue(0), near.queue(1), near_too.queue(0)].map(Result::unwrap);
    let (mut poller, mut sender) = (Poller::new(Policy::Interrupts), far.queue(1).unwrap());
    let send = || sender.send(b"x", NOW).unwrap();
    assert_eq!(while_it_waits(|| poller.next(&mut queues, PATIENCE), send), Ok(1));
    // That queue stays busy.
    drop(far_too);
    let deadline = Instant::now() + PATIENCE;
    while poller.next(&mut queues, PATIENCE) != Ok(2) {
        assert!(Instant::now() < deadline);
    }
    assert_eq!(take(&mut queues[2], NOW), Err(Error::PeerGone));
}

#[test]
fn a_corrupt_queue_says_so_and_works_after_a_wipe() {
    let [one, other] = pair(&Link::local());
    let mut queue = one.queue(0).unwrap();
    other.write_memory(512 + (128 << 10) - 256, &[0xff; 4]).unwrap();
    let error = tandem::Error::from(take(&mut queue, PATIENCE).unwrap_err());
    assert_eq!(
        error.to_string(),
        "the queue is corrupt: a message reaches past the end of the ring"
    );
    assert_eq!(other.queue(0).unwrap_err().kind(), ErrorKind::Corrupt);
    assert_eq!(one.wipe_queue(0).unwrap_err().to_string(), "the queue of channel 0 is open");
    drop(queue);
    one.wipe_queue(0).unwrap();
    other.queue(0).unwrap().send(b"clean", NOW).unwrap();
    assert_eq!(take(&mut one.queue(0).unwrap(), NOW).unwrap(), b"clean");
}

#[test]
fn a_channel_that_cannot_have_a_queue_is_refused() {
    let peer = HostPeer::join(&Link::local()).unwrap();
    let _open = peer.queue(2).unwrap();
    assert_eq!(
        [2, 8].map(|channel| peer.queue(channel).unwrap_err().kind()),
        [ErrorKind::Config; 2]
    );
    let small = HostPeer::join(&Link::local().shm_bytes(4096)).unwrap();
    assert!(small.queue(0).unwrap_err().to_string().contains("8 KiB"));
}

#[test]
fn ivshmem_peers_exchange_messages_and_see_a_death() {
    let folder = tempfile::tempdir().unwrap();
    let _broker = Broker::builder(folder.path().join("socket")).vectors(2).start().unwrap();
    let server = Ivshmem::socket(folder.path().join("socket")).vectors(2);
    let [zero, one] = [(); 2].map(|()| IvshmemPeer::join(&server).unwrap());
    assert_eq!(zero.queue(1, 2).unwrap_err().kind(), ErrorKind::Config);
    let (mut ours, mut theirs) = (zero.queue(1, 1).unwrap(), one.queue(0, 1).unwrap());
    let send = || theirs.send(b"hello", NOW).unwrap();
    assert_eq!(while_it_waits(|| take(&mut ours, PATIENCE), send).unwrap(), b"hello");
    std::mem::forget(theirs);
    assert_eq!(Death::During.meets(|| take(&mut ours, PATIENCE), one), Err(Error::PeerGone));
}

#[test]
fn an_ivshmem_peer_waits_for_a_vector_that_the_server_has_yet_to_send() {
    let folder = tempfile::tempdir().unwrap();
    let listener = std::os::unix::net::UnixListener::bind(folder.path().join("server")).unwrap();
    let server = tandem::Ivshmem::socket(folder.path().join("server")).vectors(2);
    let joining = std::thread::spawn(move || IvshmemPeer::join(&server).unwrap());
    let server = SlowServer::accept(&listener);
    let peer = joining.join().unwrap();
    // This shows that the peer has read all that was sent, so the next ring has nothing to wait
    // for but its vector.
    peer.ring(0, 0).unwrap();
    while_it_waits(|| peer.ring(0, 1), || server.send_vector(1)).unwrap();
    assert_eq!(server.vectors[1].read().unwrap(), 1);
}
