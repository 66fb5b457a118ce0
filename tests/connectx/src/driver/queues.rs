//! The commands for completion queues and raw-packet queue pairs. The provider allocates their
//! memory, and tells the driver where it is.

use rustix::io::{Errno, Result};
use softverbs::Charges;

use super::abi::{
    CORE_IN, CompletionQueueRequest, ModifyRequest, PROVIDER_IN, PROVIDER_OUT, PairRequest,
    QPT_RAW_PACKET,
};
use super::commands::Command;
use super::queries::{MOST_BLOCKS, MOST_COMPLETIONS};
use crate::card::{Channel, CompletionQueue, QueuePair, ReceiveQueue, SendQueue, State};
use crate::options::Clock;

/// The first two attributes of each method here: the object, and a destruction's answer.
const HANDLE: u16 = 0;
const EVENTS_REPORTED: u16 = 1;

pub fn create_completion_queue(command: &mut Command<'_>) -> Result<()> {
    const ENTRIES: u16 = 1;
    const USER_HANDLE: u16 = 2;
    const CHANNEL: u16 = 3;
    const FLAGS: u16 = 5;
    const GRANTED_ENTRIES: u16 = 6;
    const NAMES_UAR_PAGE: u16 = 2;
    const TIMESTAMPS: u64 = 1;
    let request = &command.request;
    let wish: CompletionQueueRequest = request.input(PROVIDER_IN)?;
    let entries = request.number(ENTRIES)? as u32;
    if !(1..=MOST_COMPLETIONS).contains(&entries) {
        return Err(Errno::INVAL);
    }
    let flags = request.number(FLAGS).unwrap_or(0);
    // Stamps in real time, compression and 128-byte entries are not modelled.
    if flags & !TIMESTAMPS != 0
        || (wish.cqe_comp_en, wish.flags) != (0, NAMES_UAR_PAGE)
        || wish.cqe_size as usize != CompletionQueue::ENTRY
    {
        return Err(Errno::OPNOTSUPP);
    }
    let size = (entries + 1).next_power_of_two();
    let mut queue = CompletionQueue::new(wish.buf_addr, wish.db_addr, size);
    queue.has_stamps = flags == TIMESTAMPS;
    queue.user_handle = request.number(USER_HANDLE)?;
    queue.channel = (request.number(CHANNEL).ok())
        .map(|fd| command.notification.caller.identify(fd as i32))
        .transpose()?;
    command.pin(queue.bytes())?;
    let (number, context) = (command.handle, command.context());
    context.doorbells.check(wish.uar_page_index.into())?;
    let is_known = |identity| context.channels.iter().any(|it| it.identity == identity);
    if !queue.channel.is_none_or(is_known) {
        return Err(Errno::BADF);
    }
    context.completion_queues.insert(number, queue);
    command.request.output(GRANTED_ENTRIES, &(size - 1))?;
    command.request.output(PROVIDER_OUT, &number)?;
    command.request.output_handle(HANDLE, number)
}

/// The library then waits until the program has acknowledged as many events as this reports.
pub fn destroy_completion_queue(command: &mut Command<'_>) -> Result<()> {
    let number = command.request.handle(HANDLE)?;
    let context = command.context();
    let uses_it = |it: &QueuePair| [it.send_completions, it.receive_completions].contains(&number);
    if context.pairs.values().any(uses_it) {
        return Err(Errno::BUSY);
    }
    let queue = (context.completion_queues.remove(&number)).ok_or(Errno::NOENT)?;
    let channel = (context.channels.iter()).find(|it| Some(it.identity) == queue.channel);
    let reported = [
        fetched(channel, queue.user_handle, queue.completion_events),
        fetched(
            context.async_channel.as_ref(),
            queue.user_handle,
            queue.async_events,
        ),
    ];
    command.request.output(EVENTS_REPORTED, &reported)
}

/// Withdraws an object's unread events, and says how many of those `raised` the program has read.
fn fetched(channel: Option<&Channel>, object: u64, raised: u32) -> u32 {
    let channel = channel.filter(|_| raised > 0);
    raised - channel.map_or(0, |channel| channel.withdraw(object))
}

pub fn create_pair(command: &mut Command<'_>) -> Result<()> {
    const DOMAIN: u16 = 2;
    const SEND_COMPLETIONS: u16 = 4;
    const RECEIVE_COMPLETIONS: u16 = 5;
    const USER_HANDLE: u16 = 7;
    const CAPACITIES: u16 = 8;
    const TYPE: u16 = 9;
    const FLAGS: u16 = 10;
    const GRANTED_CAPACITIES: u16 = 13;
    const NUMBER: u16 = 14;
    const SIGNAL_ALL: u64 = 1 << 12;
    const SCATTER_TO_ENTRY: u32 = 1 << 1;
    const NAMES_UAR_PAGE: u32 = 1 << 10;
    let request = &command.request;
    if request.number(TYPE)? != QPT_RAW_PACKET {
        return Err(Errno::OPNOTSUPP);
    }
    command.require_net_raw()?;
    let wish: PairRequest = request.input(PROVIDER_IN)?;
    // Loopback, VLAN stripping and the other options are not modelled.
    if request.number(FLAGS).unwrap_or(0) & !SIGNAL_ALL != 0
        || wish.flags & !SCATTER_TO_ENTRY != NAMES_UAR_PAGE
    {
        return Err(Errno::OPNOTSUPP);
    }
    let fits = |count: u32, most| count <= most && count.count_ones() <= 1;
    if !fits(wish.sq_wqe_count, MOST_BLOCKS)
        || !fits(
            wish.rq_wqe_count,
            command.options.max_requests.next_power_of_two(),
        )
        || wish.rq_wqe_shift > 9
    {
        return Err(Errno::INVAL);
    }
    let (slots, slot_len) = (wish.rq_wqe_count.into(), 1 << wish.rq_wqe_shift);
    let pair = QueuePair {
        state: State::Reset,
        domain: request.handle(DOMAIN)?,
        send: SendQueue::new(wish.sq_buf_addr, wish.db_addr, wish.sq_wqe_count as usize),
        receive: ReceiveQueue::new(wish.buf_addr, wish.db_addr, slots, slot_len),
        send_completions: request.handle(SEND_COMPLETIONS)?,
        receive_completions: request.handle(RECEIVE_COMPLETIONS)?,
        page: wish.bfreg_index as usize,
        is_rung: false,
        user_index: wish.uidx,
        user_handle: request.number(USER_HANDLE)?,
        async_events: 0,
    };
    let capacities: [u32; 5] = request.input(CAPACITIES)?;
    command.pin(pair.send.bytes() + pair.receive.bytes())?;
    command.device.open_port()?;
    let can_count_ticks = command.options.clock != Clock::RealTimeOnly;
    let (number, context) = (command.handle, command.context());
    context.doorbells.check(pair.page)?;
    let queues = [pair.send_completions, pair.receive_completions];
    if !context.domains.contains(&pair.domain)
        || !queues
            .iter()
            .all(|it| context.completion_queues.contains_key(it))
    {
        return Err(Errno::NOENT);
    }
    if !can_count_ticks
        && queues
            .iter()
            .any(|it| context.completion_queues[it].has_stamps)
    {
        return Err(Errno::OPNOTSUPP);
    }
    context.pairs.insert(number, pair);
    command.charge = Charges::CONNECTX5.ring;
    command.request.output(GRANTED_CAPACITIES, &capacities)?;
    command.request.output(NUMBER, &number)?;
    // No register index, and no optional fields.
    command.request.output(PROVIDER_OUT, &[0u32; 10])?;
    command.request.output_handle(HANDLE, number)
}

pub fn modify_pair(command: &mut Command<'_>) -> Result<()> {
    const STATE: u32 = 1;
    const STATE_AND_PORT: u32 = STATE | 1 << 5;
    let wish: ModifyRequest = command.request.input(CORE_IN)?;
    let pair = command.context().pairs.get_mut(&wish.qp_handle);
    let pair = pair.ok_or(Errno::INVAL)?;
    // The target is an `enum ibv_qp_state`.
    pair.state = match (pair.state, wish.qp_state, wish.attr_mask) {
        (_, 0, STATE) => {
            pair.send.reset();
            pair.receive.reset();
            State::Reset
        }
        (State::Reset | State::Init, 1, STATE_AND_PORT) if wish.port_num == 1 => State::Init,
        (State::Init, 2, STATE) => State::ReadyToReceive,
        (State::ReadyToReceive | State::ReadyToSend, 3, STATE) => State::ReadyToSend,
        (state, 6, STATE) if state != State::Reset => {
            (pair.send.has_failed, pair.receive.has_failed) = (true, true);
            State::Error
        }
        _ => return Err(Errno::INVAL),
    };
    Ok(())
}

pub fn destroy_pair(command: &mut Command<'_>) -> Result<()> {
    let number = command.request.handle(HANDLE)?;
    let (journal, context) = (command.journal, command.context());
    let pair = context.pairs.get(&number).ok_or(Errno::NOENT)?;
    if context.flows.values().any(|&(_, pair)| pair == number) {
        return Err(Errno::BUSY);
    }
    let channel = context.async_channel.as_ref();
    let reported = fetched(channel, pair.user_handle, pair.async_events);
    context.note_retirement(number, journal);
    context.pairs.remove(&number);
    command.request.output(EVENTS_REPORTED, &reported)
}
