//! Status queries: one process asks all the others which calls they are in. The query is *flooded* over
//! the overlay, each process remembers which neighbour it came from, and the replies follow those routes
//! back. Timeouts, `distworld where`, the search for deadlocks and post-mortems all rest on them.
//!
//! Opens no socket and reads no clock: the driver passes a [`Context`], and carries out each [`Output`].
//! Any message may be lost.
//!
//! | File | Job |
//! |---|---|
//! | `record` | What a process replies |
//! | `graph` | Who waits for whom, and who can never go on |
//! | `probe`, `wording` | When to look for a deadlock, what proves one, and its report |
//! | `post_mortem` | Who asks when a world fails, and for how long the others stay |
//! | `view`, `text`, `job_status` | A world as JSON and as text, and how a tool gets them |

mod graph;
mod job_status;
mod post_mortem;
mod probe;
mod record;
#[cfg(test)]
mod tests;
mod text;
mod view;
mod wording;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Sender;
pub use job_status::{job_status, job_status_json, post_mortem};
use mio::Token;
pub(crate) use post_mortem::LONGEST_DELAY;
use post_mortem::PostMortem;
use probe::{Finding, LikelyDeadlock, Schedule, Warning};
pub(crate) use record::*;
use serde::{Deserialize, Serialize};
use view::World;

use crate::types::{Member, ProcessId};
use crate::util::{BoundedMap, IdMap};

/// A process that has not replied after this long is taken to be stopped or cut off.
const TIMEOUT: Duration = Duration::from_millis(700);

type Members = IdMap<ProcessId, Arc<Member>>;

/// Who wants something of the service.
pub(crate) enum Requester {
    /// A stalled call of this process wants every process's communicators.
    Call(Sender<Statuses>),
    /// A tool such as `distworld where`, on this connection.
    Tool(Token),
    /// This process is about to leave, and may once the sender is dropped.
    Leaving { has_failed: bool, may_leave: Sender<()> },
}

/// What neighbours send to each other.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct StatusMessage(Message);

#[derive(Debug, Serialize, Deserialize)]
enum Message {
    /// For every process. `world` is that of the one that began it.
    Flood {
        id: u64,
        world: ProcessId,
        news: News,
    },
    Reply {
        query: u64,
        from: ProcessId,
        status: Box<Status>,
    },
    /// For the neighbours alone.
    Farewell {
        from: ProcessId,
        status: Box<Status>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum News {
    Query(Detail),
    Deadlock(Deadlock),
    Likely(LikelyDeadlock),
    Warning(Warning),
    PostMortemWanted,
    PostMortemDone,
}

/// What the driver knows, and where it takes its orders from.
pub(super) struct Context<'a> {
    pub now: Duration,
    pub me: &'a Member,
    /// Every process that this one knows, itself and those that have exited included.
    pub members: &'a IdMap<ProcessId, Arc<Member>>,
    pub process: &'a dyn Inspect,
    pub outputs: Vec<Output>,
}

/// What the driver is to do.
pub(super) enum Output {
    /// Send this to every neighbour but one.
    Broadcast(StatusMessage, Option<Token>),
    Send(StatusMessage, Token),
    /// Send this to a tool, and close its connection.
    Answer(job_status::Answer, Token),
    /// Wake the threads that are asleep in calls.
    Wake,
}

/// A query that this process began.
struct Query {
    purpose: Purpose,
    statuses: Statuses,
    /// Live processes that may not have replied yet. A reply costs no search, since only the last is looked at.
    awaited: Vec<ProcessId>,
    since: Duration,
}

enum Purpose {
    Call(Sender<Statuses>),
    Tool(Token),
    PostMortem,
    /// In its second round, a probe has the replies of its first.
    Probe(Option<Statuses>),
}

pub(super) struct StatusService {
    pending: BTreeMap<u64, Query>,
    /// The neighbour that each flood came from, or `None` if this process began it.
    routes: BoundedMap<u64, Option<Token>>,
    next_id: u64,
    schedule: Schedule,
    /// The keys of the warnings that have been given.
    warned: BoundedMap<u64, ()>,
    post_mortem: PostMortem,
}

impl StatusService {
    /// Ids count up from this process's random id, so those of two processes do not collide.
    pub(super) fn new(own: ProcessId) -> Self {
        let (pending, schedule, post_mortem) = Default::default();
        let (routes, warned) = (BoundedMap::new(1 << 14), BoundedMap::new(1 << 16));
        Self { pending, routes, next_id: own.0, schedule, warned, post_mortem }
    }

    pub(super) fn on_request(&mut self, requester: Requester, context: &mut Context<'_>) {
        match requester {
            Requester::Call(result) => self.ask(Purpose::Call(result), context),
            Requester::Tool(tool) => self.ask(Purpose::Tool(tool), context),
            Requester::Leaving { has_failed, may_leave } => {
                let status = Box::new(context.process.status(Detail::History));
                let farewell = StatusMessage(Message::Farewell { from: context.me.id, status });
                context.outputs.push(Output::Broadcast(farewell, None));
                if has_failed {
                    self.flood(News::PostMortemWanted, context);
                }
                self.post_mortem.on_leaving(may_leave);
            }
        }
    }

    pub(super) fn on_message(
        &mut self,
        message: StatusMessage,
        neighbour: Token,
        context: &mut Context<'_>,
    ) {
        match message.0 {
            Message::Flood { id, world, news } => {
                self.on_flood(id, world, news, Some(neighbour), context)
            }
            Message::Reply { query, from, status } => {
                self.route_reply(query, from, status, context)
            }
            Message::Farewell { from, status } => self.post_mortem.on_farewell(from, *status),
        }
    }

    /// Begins the queries that are due, and ends those that have timed out or have a reply of every live
    /// process. The driver calls it at the end of each of its turns, so at least once a tick.
    pub(super) fn poll(&mut self, context: &mut Context<'_>) {
        let Context { now, me, members, .. } = *context;
        let is_probing = self.pending.values().any(|it| matches!(it.purpose, Purpose::Probe(_)));
        if self.schedule.is_due(context) && !is_probing {
            self.ask(Purpose::Probe(None), context);
        }
        let is_ahead = |it: &Arc<Member>| it.world == me.world && it.world_rank < me.world_rank;
        if self
            .post_mortem
            .is_due(now, || members.values().all(|it| !is_ahead(it) || it.has_exited()))
        {
            self.ask(Purpose::PostMortem, context);
        }
        let is_finished = |_: &u64, Query { statuses, awaited, since, .. }: &mut Query| {
            let is_gone = |id: &ProcessId| members.get(id).is_none_or(|member| member.has_exited());
            let has_replied = |id: &ProcessId| statuses.get(id).is_some_and(|it| !it.has_left);
            while awaited.pop_if(|id| has_replied(id) || is_gone(id)).is_some() {}
            awaited.is_empty() || now - *since >= TIMEOUT
        };
        for (_, query) in Vec::from_iter(self.pending.extract_if(.., is_finished)) {
            self.finish(query, context);
        }
    }

    fn finish(&mut self, Query { purpose, statuses, .. }: Query, context: &mut Context<'_>) {
        let world = || World::new(context.me, context.members, &statuses);
        match purpose {
            Purpose::Call(result) => {
                let _ = result.send(statuses);
                context.outputs.push(Output::Wake);
            }
            Purpose::Tool(tool) => {
                context.outputs.push(Output::Answer(job_status::answer(world()), tool))
            }
            Purpose::PostMortem => {
                context.process.on_post_mortem(world().post_mortem());
                self.flood(News::PostMortemDone, context);
            }
            Purpose::Probe(earlier) => {
                match probe::judge(
                    &statuses,
                    earlier.as_ref(),
                    |key| self.warned.contains(key),
                    context,
                ) {
                    Finding::Nothing => {}
                    Finding::Suspicion => self.ask(Purpose::Probe(Some(statuses)), context),
                    Finding::Unconfirmed => self.schedule.must_repeat = true,
                    Finding::Deadlock(deadlock) => self.flood(News::Deadlock(deadlock), context),
                    Finding::Likely(likely, warning) => {
                        self.flood(News::Likely(likely), context);
                        warning.into_iter().for_each(|it| self.flood(News::Warning(it), context));
                    }
                }
            }
        }
    }

    fn ask(&mut self, purpose: Purpose, context: &mut Context<'_>) {
        let detail = match purpose {
            Purpose::Call(_) => Detail::Communicators,
            Purpose::Probe(None) => Detail::Waits,
            Purpose::Probe(Some(_)) => Detail::Traffic,
            Purpose::Tool(_) | Purpose::PostMortem => Detail::History,
        };
        let (statuses, awaited) = (Statuses::new(), context.members.keys().copied().collect());
        self.pending.insert(self.next_id, Query { purpose, statuses, awaited, since: context.now });
        self.flood(News::Query(detail), context);
    }

    fn flood(&mut self, news: News, context: &mut Context<'_>) {
        let id = self.next_id;
        self.next_id = id.wrapping_add(1);
        self.on_flood(id, context.me.world, news, None, context);
    }

    fn on_flood(
        &mut self,
        id: u64,
        world: ProcessId,
        news: News,
        from: Option<Token>,
        context: &mut Context<'_>,
    ) {
        let (now, is_own_world) = (context.now, world == context.me.world);
        // All ranks may want a post-mortem at once, and each passes on only the first wish.
        let is_wish = matches!(news, News::PostMortemWanted) && is_own_world;
        if !self.routes.insert(id, from) || (is_wish && !self.post_mortem.on_wanted(now)) {
            return;
        }
        let message = StatusMessage(Message::Flood { id, world, news: news.clone() });
        context.outputs.push(Output::Broadcast(message, from));
        match news {
            News::Query(detail) => self.reply(id, detail, is_own_world, context),
            News::Deadlock(deadlock) => context.process.on_deadlock(&deadlock),
            News::Likely(LikelyDeadlock { stuck, waits }) => {
                let is_waiting = self.schedule.stalled_for(now).is_some_and(|it| !it.is_zero());
                if is_waiting && stuck.binary_search(&context.me.id).is_ok() {
                    context.process.on_likely_deadlock(&waits);
                }
            }
            News::Warning(Warning { printer, keys, text }) => {
                if printer == context.me.id && !keys.iter().any(|key| self.warned.contains(key)) {
                    context.process.warn(&text);
                }
                keys.into_iter().for_each(|key| _ = self.warned.insert(key, ()));
            }
            News::PostMortemDone if is_own_world => self.post_mortem.on_done(now),
            News::PostMortemWanted | News::PostMortemDone => {}
        }
    }

    fn reply(&mut self, query: u64, detail: Detail, is_own_world: bool, context: &mut Context<'_>) {
        let stalled_for = self.schedule.stalled_for(context.now);
        let is_probe = matches!(detail, Detail::Waits | Detail::Traffic);
        // A process of another world may not know all the peers of this one, so its probe is no substitute.
        if is_probe && is_own_world {
            self.schedule.on_probe(context.now);
        }
        // These go first, since the query may be over with the last live process's reply.
        if detail == Detail::History {
            for (from, status) in self.post_mortem.farewells.clone() {
                self.route_reply(query, from, Box::new(status), context);
            }
        }
        // A program that is running is in no deadlock, and is disturbed as little as can be.
        let detail = if is_probe && stalled_for.is_none() { Detail::Communicators } else { detail };
        let status = Status {
            stalled_for: stalled_for.unwrap_or_default(),
            ..context.process.status(detail)
        };
        self.route_reply(query, context.me.id, Box::new(status), context);
    }

    /// Sends a reply one hop towards the process that asked, or records it if that is this process.
    fn route_reply(
        &mut self,
        query: u64,
        from: ProcessId,
        status: Box<Status>,
        context: &mut Context<'_>,
    ) {
        if let Some(&Some(next)) = self.routes.get(&query) {
            let reply = StatusMessage(Message::Reply { query, from, status });
            context.outputs.push(Output::Send(reply, next));
        } else if let Some(query) = self.pending.get_mut(&query)
            && context.members.contains_key(&from)
            // A process that has said farewell may still be there to reply for itself.
            && query.statuses.get(&from).is_none_or(|known| known.has_left)
        {
            query.statuses.insert(from, *status);
        }
    }
}

/// The service of a world of one, which has no control thread. Its waiting threads poll it.
pub(crate) struct Solitary(StatusService, Members);

impl Solitary {
    pub(crate) fn new(me: &Arc<Member>) -> Self {
        Self(StatusService::new(me.id), IdMap::from_iter([(me.id, Arc::clone(me))]))
    }

    pub(crate) fn poll(&mut self, now: Duration, me: &Member, process: &dyn Inspect) {
        self.0.poll(&mut Context { now, me, members: &self.1, process, outputs: Vec::new() });
    }
}

/// Takes a neighbour's message as if it answered each kind of query, and words the reports.
#[cfg(any(test, fuzzing))]
pub(super) fn fuzz(message: StatusMessage, me: &Arc<Member>) {
    let (now, members) = (Duration::ZERO, IdMap::from_iter([(me.id, Arc::clone(me))]));
    let mut context = Context { now, me, members: &members, process: &Idle, outputs: Vec::new() };
    if let Message::Reply { status, .. } = &message.0 {
        let statuses = Statuses::from([(me.id, Status::clone(status))]);
        probe::judge(&statuses, Some(&statuses), |_| false, &context);
        job_status::answer(World::new(me, &members, &statuses));
    }
    let mut service = StatusService::new(me.id);
    service.on_message(message, Token(1), &mut context);
    service.on_request(Requester::Tool(Token(0)), &mut context);
    service.poll(&mut context);
}

/// A process that is in no communicator, for tests of the control plane alone.
#[cfg(any(test, fuzzing))]
pub(super) struct Idle;

#[cfg(any(test, fuzzing))]
impl Inspect for Idle {
    fn status(&self, _: Detail) -> Status {
        Status::default()
    }

    fn stall(&self) -> Option<Stall> {
        None
    }

    fn on_deadlock(&self, _: &Deadlock) {}

    fn on_likely_deadlock(&self, _: &Arc<str>) {}

    fn warn(&self, _: &str) {}

    fn on_post_mortem(&self, _: String) {}
}
