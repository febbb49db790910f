//! Feeds arbitrary bytes to the links, for the fuzz targets. Not part of a normal build.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::Arc;
use std::time::Instant;

use dist_rdzv::guest::CloseOnFork;

use super::frame::{Frame, HEADER_LEN, Header};
use super::message_channel::MAX_WINDOW;
use super::{Closing, Key, Links, MessageBuf, Mode, Notice, Post, RecvBuf, Route, SendBuf};
use crate::transport::Tcp;
use crate::types::{ContextId, ElementType, Fingerprint, Kind, Member, ProcessId, Site};

const UNTOUCHED: u8 = 0xa5;

/// A script of local calls, mixed with what a peer sends.
pub fn link_frames(mut script: &[u8]) {
    if let Some(Ok(frame)) = script.first_chunk::<HEADER_LEN>().map(Header::of).map(Frame::decode) {
        assert_eq!(Frame::decode(frame.encode()), Ok(frame));
    }
    let (ours, mut theirs) = CloseOnFork::open_with(UnixStream::pair).expect("a socket pair");
    [&ours, &theirs]
        .map(|end| end.set_nonblocking(true))
        .iter()
        .for_each(|set| assert!(set.is_ok()));
    let peer = Arc::new(Member::default());
    let (opener, opened) = crossbeam_channel::unbounded();
    let transport = Box::new(Tcp::new(ours.map(|it| OwnedFd::from(it).into())));
    let _ = opener.send((peer.id, super::Change::Open(Arc::clone(&peer), transport)));

    // For each buffer: its context until that is closed, how many of its bytes are posted, and the
    // bytes, with one more as a canary.
    let mut buffers: Vec<(Option<ContextId>, usize, Vec<u8>)> = Vec::new();
    let mut links = Links::new(ProcessId(!peer.id.0), Box::new(drop), opened);
    let (mut sends, mut receives) = (Vec::new(), Vec::new());
    let (call, element) = (Fingerprint::new(Kind::Barrier), ElementType::of::<u8>());
    for _ in 0..200 {
        let Some(&[step, a, b]) = script.split_off(..3) else { break };
        let (route, tag) = (
            Route { context: ContextId(u64::from(step >> 7)), rank: 1, message_window: MAX_WINDOW },
            u32::from(b & 1),
        );
        let len = usize::from(a) << if b & 0x80 == 0 { 0 } else { 9 };
        let mut allocate = |len: usize| {
            buffers.push((Some(route.context), len, vec![UNTOUCHED; len + 1]));
            buffers.last_mut().expect("just pushed").2.as_mut_ptr()
        };
        // SAFETY: `buffers` outlives `links`, and a buffer is touched only after its context is
        // closed.
        let recv_buf = |ptr, len| unsafe { RecvBuf::new(ptr, len) };
        // SAFETY: as above.
        let send_buf = |ptr: *mut u8, len| unsafe { SendBuf::new(ptr, len) };
        let post = |mode, key, ptr: *mut u8| Post {
            context: route.context,
            mode,
            rank: Some(0),
            peer: Some(&peer),
            key,
            element: element.encode(),
            // SAFETY: as above.
            buffer: unsafe { MessageBuf::to_fill(slice_from_raw_parts_mut(ptr, len)) },
            kind: Kind::SendRecv,
            site: Site::caller(),
            timeout: None,
            scope: None,
        };
        match step % 8 {
            0 | 1 => {
                drop(theirs.write(script.split_off(..script.len().min(a.into())).unwrap_or(&[])))
            }
            // A header that is nearly right, which mutation alone would seldom find.
            2 => {
                let (kind, id) = (u64::from(step >> 3 & 15), u64::from(b >> 1 & 3));
                let has_payload = matches!(kind, 1 | 3 | 6 | 10);
                let first = kind | if has_payload { (len as u64) << 32 } else { 0 };
                let detail = match kind {
                    1 if tag == 0 => bytemuck::cast(call),
                    _ => [id << 32 | u64::from(tag) << (b >> 3 & 1), element.encode(), len as u64],
                };
                let header = [[first, route.context.0, u64::from(b) << 12], detail];
                let _ = theirs.write(bytemuck::bytes_of(&header));
            }
            3 if tag == 0 => {
                _ = links.stream_send(&peer, route, call, send_buf(allocate(len + 1), len + 1))
            }
            3 => _ = links.stream_receive(&peer, route, call, recv_buf(allocate(len + 1), len + 1)),
            4 => {
                let mode = if b & 2 == 0 { Mode::Send } else { Mode::SynchronousSend };
                let send = post(mode, Key::new(Some(0), Some(tag)), allocate(len));
                sends.extend(links.send(&peer, route, &send, b & 4 == 0).ok().flatten());
            }
            5 => {
                let mode = if b & 4 == 0 { Mode::Receive } else { Mode::PartialReceive };
                let key = Key::new(None, (b & 2 == 0).then_some(tag));
                receives.push(links.receive(&post(mode, key, allocate(len)), None));
            }
            6 => drop(theirs.write(&vec![!UNTOUCHED; len])),
            _ if a < 200 => drop(std::io::copy(&mut theirs, &mut std::io::sink())),
            _ if a < 210 => _ = links.check_peer(&peer, route.context),
            _ if a < 230 => {
                receives.pop().into_iter().for_each(|it| links.release(it, false, || None))
            }
            _ => {
                links.close(
                    route.context,
                    if tag == 0 { Closing::Orderly } else { Closing::AfterFailure },
                );
                receives.clear();
                for (context, posted, bytes) in &mut buffers {
                    if context.take_if(|context| *context == route.context).is_some() {
                        bytes[..std::mem::take(posted)].fill(UNTOUCHED);
                    }
                }
            }
        }
        links.progress(&peer);
        fail_interrupted(&mut links);
    }
    links.close_all();
    fail_interrupted(&mut links);
    assert!(sends.into_iter().all(|send| links.is_over(send)), "a send waits for ever");
    drop(links);
    for (_, posted, bytes) in buffers {
        assert!(
            bytes[posted..] == vec![UNTOUCHED; bytes.len() - posted],
            "a write outside a buffer"
        );
    }
}

/// Stands in for the runtime.
fn fail_interrupted(links: &mut Links) {
    for notice in links.take_notices(Instant::now()) {
        if let Notice::Interrupted { request, .. } = notice {
            links.fail(request.id, None);
        }
    }
}
