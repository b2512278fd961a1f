//! Infers the contents of a column or variable from its name.

use heck::ToSnakeCase;
use itertools::Itertools;
use mcctl_formats::table::normalize_name;

/// The meaning of a column, variable or dimension.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Stimulus,
    Trial,
    /// A trial's number within its stimulus.
    Repeat,
    Neuron,
    Channel,
    Count,
    /// A response that need not be a count. See [`is_rate`].
    Response,
    /// The trial's start time.
    Start,
    /// Separates recordings, which must not be pooled.
    Session,
    /// An experimental manipulation, whose levels must not be pooled.
    Condition,
    Block,
    /// A behavioral measurement. It is never a neuron, but some, such as `position`, can be the stimulus.
    Behavior,
    /// Known to be neither a neuron nor a stimulus.
    Other,
}

const NEURON_KEYWORDS: &str = "neuron unit cell cluster roi neurone neuroid spikecluster spikescluster";
/// Roles by complete name, after removing punctuation and [`IGNORED_SUFFIXES`].
const FULL_NAME_ROLES: [(Role, &str); 9] = [
    (Role::Stimulus, "trialtype trialcondition trialstimulus label"),
    (Role::Trial, "trial presentation sweep sample"),
    (Role::Repeat, "repeat rep rpt repetition replicate iteration"),
    (Role::Neuron, NEURON_KEYWORDS),
    (Role::Channel, "channel chan electrode site tetrode"),
    (Role::Count, "count spike spikecount nspike numspike spk spkcount"),
    (Role::Response, "response resp rate firingrate spikerate fr value activity dff amplitude"),
    (Role::Start, "time t timestamp start starttime onset onsettime trialstart trialstarttime trialtime"),
    (Role::Other, "index idx id row unnamed"),
];
/// Roles by a keyword at any position in the name. The first matching entry takes precedence.
const KEYWORD_ROLES: [(Role, &str); 8] = [
    (
        Role::Other,
        "time timestamp onset offset start stop end duration latency rt area region depth quality note \
         comment correct hit miss success outcome choice reward pupil running tag timeseries total mean",
    ),
    (Role::Session, SESSION_KEYWORDS),
    (Role::Block, "block run epoch"),
    (Role::Behavior, "lick wheel treadmill"),
    (Role::Stimulus, STIMULUS_KEYWORDS),
    (Role::Session, "recording experiment"),
    (Role::Condition, "attention attend attended laser opto drug treatment context task state anesthesia"),
    (Role::Behavior, BEHAVIOR_KEYWORDS),
];
const SESSION_KEYWORDS: &str = "session sess date day animal subject mouse monkey rat";
const STIMULUS_KEYWORDS: &str = "stimulus stimuli stim condition cond orientation ori direction dir angle \
    theta contrast frequency freq sf tf phase size speed coherence image img picture object category class \
    odor odour tone target grating";
const BEHAVIOR_KEYWORDS: &str = "pupil running lick licking wheel treadmill locomotion velocity acceleration \
    eye gaze saccade blink whisk whisker whisking face motion movement position arousal heart breath \
    respiration emg behavior behaviour reward reaction";
const TIME_KEYWORDS: &str = "time t timestamp timebin timepoint bin frame";
const IGNORED_SUFFIXES: [&str; 15] =
    ["id", "idx", "index", "name", "number", "num", "no", "nr", "label", "of", "s", "sec", "ms", "hz", "deg"];

/// Returns whether `word` is one of the space-separated `keywords`, optionally plural or with an ignored suffix.
fn matches_keyword(keywords: &str, word: &str) -> bool {
    let is_ignored_suffix = |suffix: &str| {
        suffix.is_empty()
            || IGNORED_SUFFIXES
                .contains(&suffix.strip_suffix('s').filter(|singular| !singular.is_empty()).unwrap_or(suffix))
    };
    keywords.split(' ').any(|keyword| {
        word == keyword || keyword.len() > 2 && word.strip_prefix(keyword).is_some_and(is_ignored_suffix)
    })
}

/// Splits `name` into lowercase alphabetic words.
fn split_words(name: &str) -> Vec<String> {
    let name = name.to_snake_case();
    name.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty()).map(str::to_owned).collect()
}

/// Infers the role of `name`. A name with a digit, such as `unit_3`, identifies one neuron and has no role,
/// except for numbered stimulus and behavior names such as `ori2` and `pupil_1`.
pub fn infer_role(name: &str) -> Option<Role> {
    let name = name.split(['(', '[']).next()?.to_snake_case();
    if name.starts_with("unnamed") || name == "level_0" {
        return Some(Role::Other);
    }
    let words = split_words(&name);
    let has_any_keyword = |keywords: &str| words.iter().any(|word| matches_keyword(keywords, word));
    if name.contains(|c: char| c.is_ascii_digit()) {
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_');
        return match STIMULUS_KEYWORDS.split(' ').contains(stem) {
            true => Some(Role::Stimulus),
            false => is_behavior(&name).then_some(Role::Behavior),
        };
    }
    let is_significant =
        |&(index, word): &(usize, &String)| index == 0 || !IGNORED_SUFFIXES.contains(&word.as_str());
    let significant_words =
        words.iter().enumerate().filter(is_significant).map(|(_, word)| word).collect_vec();
    // `stimulus_presentation_id` identifies a trial, not a stimulus.
    if let [first_word, last_word] = significant_words[..]
        && matches_keyword(STIMULUS_KEYWORDS, first_word)
        && matches_keyword("presentation trial repeat repetition", last_word)
    {
        return Some(Role::Trial);
    }
    let joined_words = significant_words.iter().join("");
    let full_match = FULL_NAME_ROLES.iter().find(|(_, keywords)| matches_keyword(keywords, &joined_words));
    full_match
        .or_else(|| KEYWORD_ROLES.iter().find(|(_, keywords)| has_any_keyword(keywords)))
        .map(|&(role, _)| role)
}

/// Returns whether `name` denotes behavior: true for `pupil_1` and `running_speed`, false for `face_cell_1`.
pub fn is_behavior(name: &str) -> bool {
    let words = split_words(name);
    let has_any_keyword = |keywords: &str| words.iter().any(|word| matches_keyword(keywords, word));
    has_any_keyword(BEHAVIOR_KEYWORDS)
        && !has_any_keyword(NEURON_KEYWORDS)
        && !has_any_keyword("patch field area site channel electrode")
}

/// Returns whether `name`, such as `motion_3`, could be either a behavior component or a neuron tuned to it.
pub fn may_name_tuned_neuron(name: &str) -> bool {
    name.contains(|c: char| c.is_ascii_digit())
        && split_words(name)
            .iter()
            .any(|word| matches_keyword("face motion movement eye saccade position velocity reward", word))
}

/// Returns whether the values of a column `name`, such as `area` or `session_start`, can identify recordings.
pub fn may_identify_recording(name: &str) -> bool {
    split_words(name)
        .iter()
        .any(|word| matches_keyword(SESSION_KEYWORDS, word) || matches_keyword("area region", word))
}

/// Strips a size prefix from a dimension name: `cells` for `ncells` or `num_cells`.
pub fn strip_size_prefix(name: &str) -> &str {
    let stems = ["", "num", "n", "N"].into_iter().filter_map(|prefix| name.strip_prefix(prefix));
    let mut stems = stems.map(|stem| stem.trim_start_matches('_'));
    stems.find(|stem| infer_role(stem).is_some() || is_time(stem)).unwrap_or(name)
}

/// Returns whether a dimension name is a meaningless default, such as `dim_0` or `x`.
pub fn is_placeholder(name: &str) -> bool {
    split_words(name)
        .iter()
        .all(|word| word.len() < 3 || matches_keyword("dim dimension phony axis row col column index", word))
}

/// Returns whether free text, such as a table's title, states that the values are firing rates.
pub fn describes_rates(text: &str) -> bool {
    let text = text.to_lowercase();
    let phrases = ["firing rate", "spike rate", "spikes/s", "sp/s", "spikes per sec"];
    phrases.iter().any(|phrase| text.contains(phrase)) && !text.contains("count")
}

/// Returns whether a column with `role` can be the stimulus even though it is not named as one.
pub fn may_be_stimulus(role: Option<Role>) -> bool {
    matches!(role, None | Some(Role::Condition | Role::Behavior))
}

/// Returns whether a name or unit denotes a rate: `firing_rate`, `u1 (Hz)` or `spikes/s`.
pub fn is_rate(name: &str) -> bool {
    let (words, lowercase_name) = (split_words(name), name.to_lowercase());
    // In `dff_30Hz`, the unit applies to the number 30, not to the values.
    let is_hertz = words.iter().any(|word| word == "hz")
        && lowercase_name
            .split("hz")
            .next()
            .is_some_and(|number_part| !number_part.ends_with(|c: char| c.is_ascii_digit()));
    let is_second = |word: &str| ["s", "sec", "second"].contains(&word);
    is_hertz
        || words.iter().any(|word| {
            matches_keyword("rate firingrate spikerate meanrate avgrate meanfr fr frs hertz sps", word)
        })
        || words.iter().tuple_windows().any(|(first, second)| first == "per" && is_second(second))
        || lowercase_name
            .rsplit_once('/')
            .is_some_and(|(_, unit)| is_second(unit.trim_matches([' ', ')', ']'])))
        || lowercase_name.trim_end_matches([')', ']']).replace('^', "").rsplit([' ', '(', '[']).next()
            == Some("s-1")
}

/// Returns whether `name` denotes spike times, such as `spike_times` or `spikes.times`.
pub fn is_spike_time(name: &str) -> bool {
    let name = normalize_name(name);
    ["spiketime", "spikestime", "spktime", "spikesample", "tspike"]
        .iter()
        .any(|prefix| name.starts_with(prefix))
}

/// Returns whether `name` can denote times within a trial: `time`, `t_ms`, `bin_centers` or `time_from_onset`.
pub fn is_time(name: &str) -> bool {
    let words = split_words(name);
    !name.contains(|c: char| c.is_ascii_digit())
        && (is_spike_time(name) || words.first().is_some_and(|first| matches_keyword(TIME_KEYWORDS, first)))
        && !words.iter().any(|word| matches_keyword("size width", word))
}

/// Returns whether `name` denotes one time bin, such as `time.0_1`, `bin3` or `25ms`.
pub fn is_time_bin(name: &str) -> bool {
    let words = split_words(name);
    // `s` is a unit in `0.5s`, but not in `s0`.
    let is_time_word = |word: &String| {
        matches_keyword(TIME_KEYWORDS, word)
            || ["sec", "ms"].contains(&word.as_str())
            || word == "s" && name.ends_with('s')
    };
    name.contains(|c: char| c.is_ascii_digit())
        && words.iter().any(is_time_word)
        && words.iter().all(|word| is_time_word(word) || matches_keyword("s to spike count spk", word))
}

/// Returns the ticks per second implied by a name or unit: 1000 for `time_ms`, and 1 by default.
pub fn get_clock_rate(name: &str) -> f64 {
    let has_any_keyword =
        |keywords: &str| split_words(name).iter().any(|word| matches_keyword(keywords, word));
    let clock_rates_by_unit =
        [("ms msec millisecond", 1e3), ("us µs usec microsecond", 1e6), ("ns nanosecond", 1e9)];
    clock_rates_by_unit.iter().find(|(keywords, _)| has_any_keyword(keywords)).map_or(1.0, |&(_, rate)| rate)
}

#[test]
fn is_rate_matches_rate_names_and_units() {
    for name in
        "firing_rate|meanrate|FR|rates|u1 (Hz)|unit_1_hz|Response [spikes/s]|spikes_per_sec|s-1|sp s^-1"
            .split('|')
    {
        assert!(is_rate(name), "{name}");
    }
    for name in "count|response|dff_30Hz|separate|frame|dF/F|spikes_sorted|units-1".split('|') {
        assert!(!is_rate(name), "{name}");
    }
}

#[test]
fn infers_role_from_common_names() {
    let cases = [
        (
            Some(Role::Stimulus),
            "Stimulus|STIMULUSID|stimID|Orientation (deg)|trial_type|spatial_frequency|labels|ori2",
        ),
        (Some(Role::Trial), "trial|Trial #|TrialNumber|trial_ids|stimulus_presentation_id"),
        (Some(Role::Neuron), "neuron|Unit ID|cell_names"),
        (Some(Role::Count), "counts|n_spikes|Spike Count|SPIKECOUNT"),
        (Some(Role::Start), "time_s|Time (s)|start_time"),
        (Some(Role::Other), "stim_on_time|Unnamed: 0|session_start|notes"),
        (Some(Role::Session), "session_id|Mouse|recording"),
        (Some(Role::Behavior), "lick_rate|pupil_1|face_pc2"),
        (None, "unit_3|face_cell_1|face_patch_1|neuron_a|V1|a|b|c"),
    ];
    for (expected, names) in cases {
        names.split('|').for_each(|name| assert_eq!(infer_role(name), expected, "{name}"));
    }
}
