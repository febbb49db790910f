//! Calls that should work, on cudarc's own slices, and calls that should be refused.

use distworld::device::cudarc::driver::{CudaContext, CudaSlice, DeviceRepr, result, sys};
use distworld::device::{DeviceComm, DeviceOptions, RawSlice};
use distworld::{Backend, Element, ErrorKind, Op, Order, bf16, f16, testing};

use super::{Rank, Result, delay};

impl Rank {
    fn read<T: DeviceRepr>(&self, slice: &CudaSlice<T>) -> Result<Vec<T>> {
        self.gpus.wait()?;
        Ok(self.stream.clone_dtoh(slice)?)
    }
}

/// NCCL's own reductions, on values whose results are exact in any order.
pub fn any_order(me: &Rank) -> Result {
    fn check<T>(me: &Rank, from: fn(f32) -> T) -> Result
    where
        T: Element + DeviceRepr + PartialEq + std::fmt::Debug,
    {
        let (gpus, stream) = (me.gpus.with_order(Order::Any), &me.stream);
        let own: Vec<_> = (0..6).map(|index| from((3 * (me.rank + index % 2)) as f32)).collect();
        for op in [Op::Sum, Op::Product, Op::Min, Op::Max] {
            let mut expected = own.clone();
            me.world.all_reduce(&mut expected, op)?;
            let input = stream.clone_htod(&own)?;
            let (mut all, mut rooted) = (input.clone(), input.clone());
            let mut part = stream.clone_htod(&own[..2])?;
            gpus.all_reduce(&mut all, op, stream)?;
            gpus.reduce(&mut rooted, op, 1, stream)?;
            gpus.reduce_scatter(&input, &mut part, op, stream)?;
            assert_eq!(me.read(&all)?, expected, "{op}");
            assert_eq!(&me.read(&rooted)?, if me.rank == 1 { &expected } else { &own }, "{op}");
            assert_eq!(me.read(&part)?, expected[2 * me.rank..][..2], "{op}");
        }
        Ok(())
    }
    check(me, f16::from_f32)?;
    check(me, bf16::from_f32)?;
    check(me, f32::from)?;
    check(me, f64::from)?;
    check(me, |value| -value as i32)?;

    let (gpus, stream) = (me.gpus.with_order(Order::Any), &me.stream);
    let mut mean = stream.clone_htod(&[3.0 * me.rank as f32])?;
    let mut greatest = stream.clone_htod(&[if me.rank == 1 { f32::NAN } else { 1.0 }])?;
    gpus.all_reduce(&mut mean, Op::Mean, stream)?;
    gpus.all_reduce(&mut greatest, Op::Max, stream)?;
    assert!((me.read(&mean)?[0] - 3.0).abs() < 1e-5);
    assert!(me.read(&greatest)?[0].is_nan());
    Ok(())
}

pub fn moves(me: &Rank) -> Result {
    let Rank { gpus, stream, rank, size, .. } = me;
    let of = |rank: usize, count: usize| -> Vec<_> {
        (0..count).map(|index| bf16::from_bits(((rank * 1000 + index) % 0x7000) as u16)).collect()
    };
    for each in [0, 1, 333] {
        let (own, mut expected) = (of(*rank, each * size), vec![bf16::ZERO; each * size]);
        let input = stream.clone_htod(&own)?;
        let mut output = input.clone();

        gpus.broadcast(&mut output, size - 1, stream)?;
        assert_eq!(me.read(&output)?, of(size - 1, each * size));
        gpus.all_gather(&input.slice(..each), &mut output, stream)?;
        me.world.all_gather(&own[..each], &mut expected)?;
        assert_eq!(me.read(&output)?, expected);
        gpus.all_to_all(&input, &mut output.slice_mut(..), stream)?;
        me.world.all_to_all(&own, &mut expected)?;
        assert_eq!(me.read(&output)?, expected);

        let (right, left, mut copy) = ((rank + 1) % size, (rank + size - 1) % size, output.clone());
        let ring = gpus.transfers(stream).send(&input, right).recv(&mut output, left);
        ring.recv(&mut copy, *rank).send(&input, *rank).submit()?;
        assert_eq!((me.read(&output)?, me.read(&copy)?), (of(left, each * size), own));

        // Two messages keep their order, and a rank that has no part in them waits for nobody.
        if *rank == 0 {
            gpus.send(&input, 1, stream)?;
            gpus.send(&input.slice(..each), 1, stream)?;
        } else if *rank == 1 {
            gpus.recv(&mut copy, 0, stream)?;
            gpus.recv(&mut copy.slice_mut(each..2 * each), 0, stream)?;
            assert_eq!(me.read(&copy)?[..2 * each], [of(0, each), of(0, each)].concat());
        }
        gpus.wait()?;
    }
    Ok(())
}

/// Each stage waits after each call. It groups a send with a receive that the next stage feeds only
/// after it has waited for that send.
pub fn pipeline(me: &Rank) -> Result {
    const BATCHES: usize = 4;
    let Rank { gpus, stream, rank, size, .. } = me;
    let (before, next) = (rank.checked_sub(1), Some(rank + 1).filter(|next| next < size));
    let trade = |peer: Option<usize>, sent: Option<usize>, awaited: Option<usize>| -> Result {
        let Some(peer) = peer else { return Ok(()) };
        let (ours, mut theirs) = (stream.clone_htod(&[sent.unwrap_or(0)])?, stream.alloc_zeros(1)?);
        let mut group = gpus.transfers(stream);
        if sent.is_some() {
            group = group.send(&ours, peer);
        }
        if awaited.is_some() {
            group = group.recv(&mut theirs, peer);
        }
        group.submit()?;
        assert_eq!(me.read::<usize>(&theirs)?, [awaited.unwrap_or(0)]);
        Ok(())
    };
    let forward = |batch| (batch < BATCHES).then_some(100 + batch);
    let backward = |batch| Some(200 + batch);

    // NCCL holds a whole group back until both of its directions are connected.
    for peer in [before, next] {
        trade(peer, Some(1), Some(1))?;
    }
    // One batch goes there and back.
    trade(before, None, Some(2))?;
    trade(next, Some(2), Some(3))?;
    trade(before, Some(3), None)?;

    // One forward, one backward.
    let ahead = size - 1 - rank;
    for batch in 0..ahead {
        trade(before, None, forward(batch))?;
        trade(next, forward(batch), None)?;
    }
    trade(before, None, forward(ahead))?;
    for batch in 0..BATCHES {
        trade(next, forward(batch + ahead), backward(batch))?;
        trade(before, None, forward(batch + ahead + 1))?;
        trade(before, backward(batch), None)?;
    }
    Ok(())
}

/// Calls on several streams share the scratch, and their buffers go from stream to stream.
pub fn streams(me: &Rank) -> Result {
    let (gpus, context) = (&me.gpus, me.stream.context());
    let streams = [context.new_stream()?, context.new_stream()?, context.default_stream()];
    let upload = |index: usize| streams[index % 3].clone_htod(&vec![index as f32; 3000]);
    let mut buffers = (0..6).map(upload).collect::<std::result::Result<Vec<_>, _>>()?;
    for round in 0..3 {
        for (index, buffer) in buffers.iter_mut().enumerate() {
            gpus.all_reduce(buffer, Op::Sum, &streams[(index + round + me.rank) % 3])?;
        }
    }
    // A buffer may be dropped while its call is still to run.
    gpus.all_reduce(&mut upload(0)?, Op::Sum, &streams[1])?;
    // The reads are ordered by the streams alone.
    for (index, buffer) in buffers.iter().enumerate() {
        assert_eq!(me.stream.clone_dtoh(buffer)?, vec![(index * me.size.pow(3)) as f32; 3000]);
    }

    // SAFETY: the stream and the memory are made here, and ended after the wait.
    unsafe {
        let handle = result::stream::create(result::stream::StreamKind::NonBlocking)?;
        let (address, mut values) = (result::malloc_sync(8)?, [1.5f32, 2.5]);
        result::memcpy_htod_async(address, &values, handle)?;
        let stream = gpus.gpu().borrow_stream(handle.cast());
        gpus.all_reduce(&mut RawSlice::<f32>::new(address, 2, &stream), Op::Sum, &stream)?;
        result::memcpy_dtoh_async(&mut values, address, handle)?;
        gpus.wait()?;
        assert_eq!(values, [1.5, 2.5].map(|value| value * me.size as f32));
        result::stream::destroy(handle)?;
        result::free_sync(address)?;
    }

    // A thread that has never touched CUDA.
    let elsewhere = || -> Result {
        gpus.all_reduce(&mut buffers[1], Op::Mean, &me.stream)?;
        Ok(gpus.wait()?)
    };
    std::thread::scope(|scope| scope.spawn(elsewhere).join().unwrap())?;
    assert!(gpus.test()?);
    Ok(())
}

/// The stream that candle uses by default. Its handle means another stream on each thread, and so on
/// NCCL's. The context has no other stream, so cudarc adds no events.
pub fn per_thread(me: &Rank) -> Result {
    let (gpus, peer) = (&me.gpus, 1 - me.rank);
    let stream = CudaContext::new(gpus.gpu().index())?.per_thread_stream();
    let calls = || -> Result {
        let late = |value: f32| -> Result<_> {
            let (source, mut data) = (stream.clone_htod(&[value; 100])?, stream.alloc_zeros(100)?);
            delay(&stream)?;
            stream.memcpy_dtod(&source, &mut data)?;
            Ok(data)
        };
        // The reads are ordered by the stream alone.
        for order in [Order::Tree, Order::Any] {
            let mut data = late(1.0 + me.rank as f32)?;
            gpus.with_order(order).all_reduce(&mut data, Op::Sum, &stream)?;
            assert_eq!(stream.clone_dtoh(&data)?, [3.0; 100], "{order:?}");
        }
        let (mut theirs, ours) = (stream.alloc_zeros::<f32>(100)?, late(1.0 + me.rank as f32)?);
        gpus.transfers(&stream).send(&ours, peer).recv(&mut theirs, peer).submit()?;
        assert_eq!(stream.clone_dtoh(&theirs)?, [1.0 + peer as f32; 100]);
        Ok(gpus.wait()?)
    };
    calls()?;
    std::thread::scope(|scope| scope.spawn(calls).join().unwrap())
}

pub fn split(me: &Rank) -> Result {
    let gather = |gpus: &DeviceComm| -> Result<_> {
        let (own, mut all) =
            (me.stream.clone_htod(&[me.rank as u32])?, me.stream.alloc_zeros(gpus.size())?);
        gpus.all_gather(&own, &mut all, &me.stream)?;
        gpus.wait()?;
        Ok(me.stream.clone_dtoh(&all)?)
    };
    let part = me.gpus.split([Some(7), Some(9), None, Some(7)][me.rank], 10 - me.rank)?;
    let members = part.as_ref().map(gather).transpose()?;
    assert_eq!(members.as_deref(), [Some(&[3, 0][..]), Some(&[1]), None, Some(&[3, 0])][me.rank]);
    drop(part);
    assert_eq!(gather(&me.gpus)?, [0, 1, 2, 3]);
    // A part of the host's world has the same GPUs.
    let half = me.world.split(Some(me.rank % 2), 0)?.unwrap().device_comm()?;
    assert_eq!(half.gpu().index(), me.gpus.gpu().index());
    assert_eq!(gather(&half)?, [me.rank % 2, me.rank % 2 + 2].map(|rank| rank as u32));
    Ok(())
}

/// Each group forms once, so after that one rank may ask alone.
pub fn kept(me: &Rank) -> Result {
    let twin = me.world.duplicate()?;
    twin.device_comm()?;
    if me.rank == 0 {
        for group in [&me.world, &twin] {
            for order in [Order::Any, Order::Tree] {
                let gpus = group.with_order(order).device_comm()?;
                assert!(format!("{gpus:?}").contains(&format!("order: {order:?}")), "{gpus:?}");
            }
        }
    }
    Ok(me.world.barrier()?)
}

/// Rank 1 uses up 5 s of the time to join.
pub fn late_split() -> Result {
    if std::env::var("DIST_RANK")? == "1" {
        std::thread::sleep(std::time::Duration::from_secs(5));
    }
    Ok(Rank::join()?.gpus.split(Some(0), 0).map(drop)?)
}

#[track_caller]
fn assert_refused(result: distworld::Result<()>, text: &str) {
    let error = result.expect_err(text);
    let is_refusal = matches!(error.kind(), ErrorKind::InvalidArgument(_));
    assert!(is_refusal && error.to_string().contains(text), "{error}");
}

pub fn refusals(me: &Rank) -> Result {
    let Rank { gpus, stream, rank, .. } = me;
    let (three, mut four) = (stream.clone_htod(&[1i32; 3])?, stream.clone_htod(&[1i32; 4])?);
    assert_refused(
        gpus.all_gather(&three, &mut four, stream),
        "output has 4 elements, but needs 3",
    );
    assert_refused(gpus.reduce_scatter(&three, &mut four, Op::Sum, stream), "input has 3 elements");
    assert_refused(gpus.all_to_all(&three, &mut four.slice_mut(..3), stream), "input has 3");
    assert_refused(gpus.all_to_all(&three.slice(..2), &mut four, stream), "output has 4");
    assert_refused(gpus.broadcast(&mut four, 2, stream), "root 2 is no rank");
    assert_refused(gpus.reduce(&mut four, Op::Sum, usize::MAX, stream), "is no rank");
    assert_refused(gpus.all_reduce(&mut four, Op::Mean, stream), "mean is not defined for i32");
    let (ascending, mut floats) =
        (gpus.with_order(Order::Ascending), stream.alloc_zeros::<f32>(4)?);
    assert_refused(ascending.all_reduce(&mut floats, Op::Sum, stream), "in ascending order");
    assert_refused(gpus.send(&three, 2, stream), "there is no rank 2");
    assert_refused(gpus.send(&three, *rank, stream), "sends to itself");
    let uneven = gpus.transfers(stream).send(&three, *rank).recv(&mut four, *rank);
    assert_refused(uneven.submit(), "sends to itself");
    assert_refused(gpus.gpu().fold(&three, &mut four, Op::Sum, stream), "3 elements are not");
    assert_refused(gpus.gpu().fold(&three, &mut four.slice_mut(..0), Op::Sum, stream), "rows of 0");
    let cramped = DeviceComm::new(&me.world, DeviceOptions::default().scratch_bytes(255));
    assert_refused(cramped.map(drop), "2 ranks need 256");

    // cudarc keeps events in the context that has made a stream, and none in the other.
    let foreign = gpus.gpu().context().default_stream();
    let mut stranger = foreign.alloc_zeros::<i32>(4)?;
    let text = "come from different `CudaContext`s";
    assert_refused(gpus.all_reduce(&mut four, Op::Sum, &foreign), text);
    assert_refused(gpus.all_reduce(&mut stranger, Op::Sum, stream), text);
    assert_refused(gpus.recv(&mut four, 1 - rank, &foreign), text);
    assert_refused(gpus.gpu().fold(&stranger, &mut four, Op::Sum, stream), text);
    gpus.all_reduce(&mut stranger, Op::Sum, &stream.context().default_stream())?;
    // The handles are equal, but no event would order the buffer's next use on `stream`.
    let mut tracked = stream.context().default_stream().alloc_zeros::<i32>(4)?;
    assert_refused(gpus.all_reduce(&mut tracked, Op::Sum, &foreign), text);

    let capturing = stream.context().new_stream()?;
    capturing.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
    let captured = gpus.all_reduce(&mut four, Op::Sum, &capturing);
    // SAFETY: the stream is live, and is capturing.
    unsafe { result::stream::end_capture(capturing.cu_stream()) }?;
    assert_refused(captured, "capturing a CUDA graph");

    gpus.all_reduce(&mut four, Op::Sum, stream)?;
    assert_eq!(me.read(&four)?, [2; 4]);
    Ok(())
}

/// Needs two GPUs.
pub fn other_gpu(me: &Rank) -> Result {
    let other = CudaContext::new(1 - me.gpus.gpu().index())?.default_stream();
    let (mut theirs, mut ours) = (other.alloc_zeros::<f32>(4)?, me.stream.alloc_zeros::<f32>(4)?);
    assert_refused(
        me.gpus.all_reduce(&mut theirs, Op::Sum, &me.stream),
        "buffer belongs to another",
    );
    assert_refused(me.gpus.all_reduce(&mut ours, Op::Sum, &other), "stream belongs to another");
    assert_refused(me.gpus.recv(&mut theirs, 1 - me.rank, &me.stream), "buffer belongs to another");
    assert_refused(me.gpus.gpu().fold(&theirs, &mut ours, Op::Sum, &me.stream), "input belongs to");

    // Another library that is using the other GPU must find it still current after each of our calls.
    let (gpus, stream, mut spare) = (&me.gpus, &me.stream, ours.clone());
    let keeps = |name: &str, call: &mut dyn FnMut() -> distworld::Result<()>| -> Result {
        other.context().bind_to_thread()?;
        call()?;
        assert_eq!(result::ctx::get_current()?, Some(other.context().cu_ctx()), "{name}");
        Ok(())
    };
    keeps("all_reduce", &mut || gpus.all_reduce(&mut ours, Op::Sum, stream))?;
    keeps("transfers", &mut || {
        gpus.transfers(stream).send(&ours, 1 - me.rank).recv(&mut spare, 1 - me.rank).submit()
    })?;
    keeps("wait", &mut || gpus.wait())?;
    keeps("fold", &mut || gpus.gpu().fold(&ours, &mut spare, Op::Sum, stream))?;
    keeps("a failure to form", &mut || {
        let unequal = me.world.device_options().scratch_bytes((1 + me.rank) << 20);
        DeviceComm::new(&me.world, unequal).expect_err("the ranks asked for different amounts");
        Ok(())
    })?;
    keeps("forming and closing", &mut || gpus.split(Some(0), 0).map(drop))
}

/// Rank 0 makes all its calls before the others make any, and only it waits.
pub fn run_ahead(me: &Rank) -> Result {
    let mut data = me.stream.clone_htod(&[me.rank as f32; 4])?;
    let mut calls =
        || (0..200).try_for_each(|_| me.gpus.all_reduce(&mut data, Op::Mean, &me.stream));
    if me.rank == 0 {
        calls()?;
        assert!(!me.gpus.test()?);
        me.world.barrier()?;
        assert_eq!(me.read(&data)?, [(me.size - 1) as f32 / 2.0; 4]);
    } else {
        me.world.barrier()?;
        calls()?;
    }
    Ok(me.world.barrier()?)
}

/// Ranks that are threads of one process, each with the GPU that it gets by default.
pub fn threads() -> Result {
    let results = testing::World::new(3).backend(Backend::Tcp).threads(|world| -> Result {
        let gpus = DeviceComm::new(&world, DeviceOptions::default())?;
        assert_eq!(gpus.gpu().index(), world.rank());
        let stream = gpus.gpu().context().default_stream();
        let mut data = stream.clone_htod(&[world.rank() as f64; 100])?;
        gpus.all_reduce(&mut data, Op::Sum, &stream)?;
        gpus.wait()?;
        assert_eq!(stream.clone_dtoh(&data)?, [3.0; 100]);
        Ok(())
    });
    results.into_iter().flatten().collect()
}
