//! Feeds arbitrary bytes to the links, for the fuzz targets. Not part of a normal build.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use super::frame::{Frame, HEADER_LEN};
use super::{Closing, Filter, Links, MAX_WINDOW, Outcome, RecvBuf, Route, SendBuf, SendDescriptor};
use crate::transport::Tcp;
use crate::types::{ContextId, ElementType, Fingerprint, Kind, Member, ProcessId};

const UNTOUCHED: u8 = 0xa5;

/// A script of local calls, mixed with what a peer sends.
pub fn link_frames(mut script: &[u8]) {
    if let Some(Ok(frame)) = script.first_chunk::<HEADER_LEN>().map(Frame::decode) {
        assert_eq!(Frame::decode(&frame.encode()), Ok(frame));
    }
    let (ours, mut theirs) = UnixStream::pair().expect("a socket pair");
    [&ours, &theirs]
        .map(|end| end.set_nonblocking(true))
        .iter()
        .for_each(|set| assert!(set.is_ok()));
    let peer = Arc::new(Member::default());
    let (opener, opened) = crossbeam_channel::unbounded();
    let _ = opener.send((Arc::clone(&peer), Box::new(Tcp::new(OwnedFd::from(ours).into())) as _));

    // For each buffer: its context until that is closed, how many of its bytes are posted, and the
    // bytes, with one more as a canary.
    let mut buffers: Vec<(Option<ContextId>, usize, Vec<u8>)> = Vec::new();
    let (mut links, mut sends) =
        (Links::new(ProcessId(!peer.id.0), Box::new(drop), opened), Vec::new());
    let (call, element) = (Fingerprint::new(Kind::Barrier), ElementType::of::<u8>());
    for _ in 0..200 {
        let Some(&[step, a, b]) = script.split_off(..3) else { break };
        let (route, tag) = (
            Route { context: ContextId(u64::from(step >> 7)), window: MAX_WINDOW },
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
        match step % 8 {
            0 | 1 => {
                drop(theirs.write(script.split_off(..script.len().min(a.into())).unwrap_or(&[])))
            }
            // A header that is nearly right, which mutation alone would seldom find.
            2 => {
                let (kind, id) = (u64::from(step >> 3 & 15), u64::from(b >> 1 & 3));
                let has_payload = matches!(kind, 1 | 3 | 6);
                let first = kind | if has_payload { (len as u64) << 32 } else { 0 };
                let detail = match kind {
                    1 if tag == 0 => bytemuck::cast(call),
                    _ => [id << 32 | u64::from(tag), element.encode(), len as u64],
                };
                let header = [[first, route.context.0, u64::from(b) << 12], detail];
                let _ = theirs.write(bytemuck::bytes_of(&header));
            }
            3 if tag == 0 => {
                _ = links.stream_send(&peer, route, call, send_buf(allocate(len + 1), len + 1))
            }
            3 => _ = links.stream_receive(&peer, route, call, recv_buf(allocate(len + 1), len + 1)),
            4 => {
                let send = SendDescriptor { tag, element, buffer: send_buf(allocate(len), len) };
                let request = links.send(&peer, route, send);
                // A send on a closed communicator gets no outcome: the communicator's failure ends
                // it.
                if !links.shared.closed.contains(&route.context) {
                    sends.push((route.context, request));
                }
            }
            5 => {
                let filter = Filter { from: None, tag: (b & 2 == 0).then_some(tag) };
                links.receive(route.context, filter, element, Some(recv_buf(allocate(len), len)));
            }
            6 => drop(theirs.write(&vec![!UNTOUCHED; len])),
            _ if a < 200 => drop(std::io::copy(&mut theirs, &mut std::io::sink())),
            _ if a < 210 => links.query_close(&peer, route.context),
            _ => {
                links.close(
                    route.context,
                    if tag == 0 { Closing::Orderly } else { Closing::AfterFailure },
                );
                sends.retain(|(context, _)| *context != route.context);
                for (context, posted, bytes) in &mut buffers {
                    if context.take_if(|context| *context == route.context).is_some() {
                        bytes[..std::mem::take(posted)].fill(UNTOUCHED);
                    }
                }
            }
        }
        links.progress(&peer);
    }
    links.close_all();
    for (_, request) in sends {
        let outcome = links.take_outcome(request);
        assert!(
            matches!(outcome, Some(Outcome::Sent | Outcome::Aborted(..))),
            "a send waits for ever"
        );
    }
    drop(links);
    for (_, posted, bytes) in buffers {
        assert!(
            bytes[posted..] == vec![UNTOUCHED; bytes.len() - posted],
            "a write outside a buffer"
        );
    }
}
