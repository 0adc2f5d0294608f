//! Names, users, and other sides that do not keep to the protocol. Each socket is in the test's own folder.

use std::fs;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::time::Duration;

use gpu_share::{Endpoint, Error, Layout, Notice, Published};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::world::{LONG, World, on_sim, receive, until};

const SHORT: Duration = Duration::from_millis(50);

fn socket(world: &World<'_>) -> (OwnedFd, SocketAddrUnix) {
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None);
    (socket.unwrap(), SocketAddrUnix::new(world.endpoint.path()).unwrap())
}

fn client(world: &World<'_>) -> OwnedFd {
    let (socket, address) = socket(world);
    net::connect(&socket, &address).unwrap();
    socket
}

fn server(world: &World<'_>) -> OwnedFd {
    let (socket, address) = socket(world);
    net::bind(&socket, &address).and_then(|()| net::listen(&socket, 4)).unwrap();
    socket
}

fn greeting(version: u32, code: u32) -> Vec<u8> {
    [&b"gpushare"[..], &version.to_le_bytes(), &code.to_le_bytes(), &[0; 36]].concat()
}

fn refusal(published: &Published) -> Result<(), Error> {
    match published.next_notice(LONG) {
        Some(Notice::Refused(error)) => Err(error),
        Some(_) => refusal(published),
        None => Ok(()),
    }
}

#[test]
fn a_name_in_use_is_refused_until_its_owner_lets_go() {
    on_sim(|world| {
        let published = world.publish()?;
        fails!(world.endpoint.listen(), Error::NameInUse { .. });
        world.attach()?;
        drop(published);
        assert_eq!(fs::read_dir(&world.folder)?.count(), 0);
        let _another_program = server(world);
        fails!(world.endpoint.listen(), Error::NameInUse { .. });
        assert!(world.endpoint.path().exists());
        Ok(())
    });
}

#[test]
fn a_stale_socket_is_named_and_then_replaced() {
    on_sim(|world| {
        let (stale, address) = socket(world);
        net::bind(stale, &address)?;
        fails!(world.attach(), Error::Stale { .. });
        fails!(
            world.endpoint.clone().timeout(SHORT).wait_for_owner().status(),
            Error::Stale { .. }
        );
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| world.endpoint.clone().wait_for_owner().status());
            let _published = world.publish()?;
            assert_eq!(waiting.join().unwrap()?.layout.entries().len(), 2);
            Ok(())
        })
    });
}

#[test]
fn a_bad_name_is_refused_and_no_file_is_removed() {
    on_sim(|world| {
        for name in ["", "..", "a/", "a\0b", "a.lock", &"a".repeat(200)] {
            fails!(Endpoint::new(name), Error::BadName { .. });
        }
        fails!(
            Endpoint::new(world.folder.path().join("meta/llama"))?.listen(),
            Error::BadName { .. }
        );
        for file in ["name", "name.lock"].map(|name| world.folder.path().join(name)) {
            fs::write(&file, "data")?;
            fails!(world.endpoint.listen(), Error::BadName { .. });
            assert_eq!(fs::read(&file)?, b"data");
            fs::remove_file(file)?;
        }
        Ok(())
    });
}

/// As when a model's path is given in place of its name.
#[test]
fn a_file_or_folder_is_not_taken_for_a_stale_socket() {
    on_sim(|world| {
        fs::write(world.endpoint.path(), "data")?;
        fails!(world.attach(), Error::BadName { .. });
        fails!(Endpoint::new(&world.folder)?.status(), Error::BadName { .. });
        Ok(())
    });
}

#[test]
fn each_side_admits_only_its_users() {
    on_sim(|world| {
        let mode = || fs::metadata(world.endpoint.path()).unwrap().permissions().mode() & 0o777;
        let strangers = world.endpoint.clone().users([rustix::process::geteuid().as_raw() + 1]);
        let published = world.publish()?;
        fails!(strangers.status(), Error::UntrustedUser { .. });
        assert_eq!(mode(), 0o600);
        drop(published);

        let published = world.publish_on(&strangers)?;
        fails!(world.attach(), Error::NotAdmitted { .. });
        fails!(refusal(&published), Error::UntrustedUser { .. });
        assert_eq!((mode(), world.rig.sim().unwrap().calls_to("page_import")), (0o666, 0));
        Ok(())
    });
}

#[test]
fn a_wrong_version_length_or_type_is_refused_and_the_owner_goes_on() {
    on_sim(|world| {
        let (published, good) = (world.publish()?, greeting(1, 1));
        for (message, words) in [
            (greeting(2, 1), "version 2"),
            (greeting(1, 9), "9 is no type"),
            (good[..20].to_vec(), "shorter"),
            ([&good[..], &[0; 5000]].concat(), "longer"),
            (b"GET / HTTP/1.1\r\n".to_vec(), "not of this protocol"),
        ] {
            let client = client(world);
            net::send(&client, &message, SendFlags::NOSIGNAL)?;
            let error = refusal(&published).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
        fails!(unsafe { world.endpoint.connect(&[]) }, Error::WrongKind { asked: "a channel", .. });
        Ok(world.attach().map(drop)?)
    });
}

#[test]
fn silent_clients_hold_up_nobody_and_are_turned_away() {
    on_sim(|world| {
        let published = world.publish()?;
        let _crowd = Vec::from_iter((0..80).map(|_| client(world)));
        world.attach()?;
        fails!(refusal(&published), Error::Silent { .. });
        drop(published);

        let published = world.publish_on(&world.endpoint.clone().timeout(SHORT))?;
        let _silent = client(world);
        fails!(refusal(&published), Error::Silent { .. });
        Ok(())
    });
}

#[test]
fn an_owner_that_is_full_says_so_until_one_leaves() {
    let limit = getrlimit(Resource::Nofile);
    // This process has both ends of each connection.
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    on_sim(|world| {
        let (published, mut clients) = (world.publish()?, Vec::new());
        for _ in 0..512 {
            let client = client(world);
            net::send(&client, &greeting(1, 1), SendFlags::NOSIGNAL)?;
            net::recv(&client, &mut [0; 64], RecvFlags::empty())?;
            clients.push(client);
        }
        fails!(world.attach(), Error::Full);
        clients.pop();
        until(|| published.attached().len() == 511);
        Ok(world.attach().map(drop)?)
    });
}

#[test]
fn an_owner_that_is_silent_or_wrong_gives_an_error() {
    on_sim(|world| {
        let listener = world.endpoint.listen()?;
        fails!(world.endpoint.clone().timeout(SHORT).status(), Error::Silent { .. });
        drop(listener);

        let (server, file) = (server(world), tempfile::tempfile()?);
        for (answer, files, words) in [
            (greeting(7, 100), 0, "version 7"),
            (greeting(1, 55), 0, "55 is no type"),
            (greeting(1, 100), 1, "1 descriptors in place of 2"),
            (greeting(1, 100), 2, "not that of a sealed file"),
        ] {
            let error = std::thread::scope(|scope| {
                let attaching = scope.spawn(|| world.attach().unwrap_err().to_string());
                let (socket, files) = (net::accept(&server).unwrap(), vec![file.as_fd(); files]);
                let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
                let mut control = net::SendAncillaryBuffer::new(&mut space);
                control.push(net::SendAncillaryMessage::ScmRights(&files));
                net::sendmsg(&socket, &[IoSlice::new(&answer)], &mut control, SendFlags::NOSIGNAL)
                    .unwrap();
                attaching.join().unwrap()
            });
            assert!(error.contains(words), "{error}");
        }
        Ok(())
    });
}

/// A channel to a caller that does nothing, with that caller's socket and its control memory.
fn channel_to_a_mock(
    world: &World<'_>,
    timeout: Duration,
) -> (gpu_share::Channel, OwnedFd, fs::File) {
    let layout = Layout::new().add_blocks::<u8>("kv", 2, &[8]).unwrap().clone();
    let (mut listener, client) =
        (world.endpoint.clone().timeout(timeout).listen().unwrap(), client(world));
    net::send(&client, &greeting(1, 2), SendFlags::NOSIGNAL).unwrap();
    let channel = unsafe { listener.accept(&layout, world.first.device(), LONG) }.unwrap().unwrap();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = net::RecvAncillaryBuffer::new(&mut space);
    net::recvmsg(
        &client,
        &mut [IoSliceMut::new(&mut [0; 64])],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    )
    .unwrap();
    let Some(net::RecvAncillaryMessage::ScmRights(files)) = control.drain().next() else {
        panic!()
    };
    (channel, client, files.last().unwrap().into())
}

/// Has that caller post its first send, of `block` and with signal 0.
fn post(control: &fs::File, block: u32) -> std::io::Result<()> {
    // In version 1, with two blocks: the byte offsets of the caller's queue and of its count of words.
    let (queue, posted) = (4 * (32 * 1024 + 16), 4 * 5 * 32);
    control.write_all_at([0, 1, 0, 0, 1, block].map(u32::to_ne_bytes).as_flattened(), queue)?;
    control.write_all_at(&6u32.to_ne_bytes(), posted)
}

#[test]
fn a_stopped_peer_fails_the_channel() {
    on_sim(|world| {
        let (channel, _socket, _) = channel_to_a_mock(world, SHORT);
        fails!(receive(&channel, &world.first), Error::Silent { .. });
        Ok(())
    });
}

/// It says so before it lets its streams go, and hangs up only afterwards.
#[test]
fn a_peer_that_has_given_up_is_noticed_before_it_hangs_up() {
    on_sim(|world| {
        let (channel, _socket, control) = channel_to_a_mock(world, LONG);
        channel.check()?;
        control.write_all_at(&1u32.to_ne_bytes(), 4 * 3 * 32)?;
        fails!(channel.check(), Error::PeerGone);
        Ok(())
    });
}

/// Either would give two owners of the same bytes, or a buffer outside the page.
#[test]
fn a_peer_cannot_send_a_block_that_is_not_its_own() {
    for block in [0, 2, u32::MAX] {
        on_sim(|world| {
            let (channel, _socket, control) = channel_to_a_mock(world, LONG);
            assert!(control.set_len(0).is_err());
            post(&control, block)?;
            let error = receive(&channel, &world.first).unwrap_err().to_string();
            assert!(
                error.contains("not the sender's to give") && channel.check().is_err(),
                "{error}"
            );
            Ok(())
        });
    }
}

/// The send had arrived when it was received, so no deadline watches its wait.
#[test]
fn a_peer_that_damages_a_signal_leaves_no_stream_waiting() {
    let signal = 4 * (16 + 8) * 1024;
    for (damage, dies) in [(0, false), (0, true), (1 << 63 | 1, false)] {
        on_sim(|world| {
            let (channel, socket, control) = channel_to_a_mock(world, LONG);
            channel.send(&mut channel.take("kv", 1)?, 0, &world.first)?;
            world.first.synchronize()?;
            control.write_all_at(&1u64.to_ne_bytes(), signal)?;
            post(&control, 0)?;
            let stall = world.rig.stall(&world.first);
            assert!(receive(&channel, &world.first)?.arrival.is_complete()?);
            control.write_all_at(&u64::to_ne_bytes(damage), signal)?;
            let _socket = Some(socket).filter(|_| !dies);
            drop(stall);
            until(|| channel.check().is_err() && world.first.is_idle().unwrap());
            assert!(dies || matches!(channel.check(), Err(Error::Malformed { .. })));
            Ok(())
        });
    }
}
