//! Escapes control characters in user input, which a terminal would interpret and XML forbids.

use std::fmt::Write;

/// Replaces each control character with a visible `\uXXXX` escape, newlines and tabs included.
pub fn escape_controls(text: &str) -> String {
    escape_controls_except(text, &[])
}

/// Like [`escape_controls`], but keeps tabs and line breaks, and converts CRLF to LF. Serialized JSON decodes to the
/// same value, because it has the same escape syntax.
pub fn escape_controls_in_lines(text: &str) -> String {
    escape_controls_except(&text.replace("\r\n", "\n"), &['\n', '\t'])
}

fn escape_controls_except(text: &str, allowed_characters: &[char]) -> String {
    let mut escaped_text = String::with_capacity(text.len());
    for character in text.chars() {
        if is_control_character(character) && !allowed_characters.contains(&character) {
            _ = write!(escaped_text, "\\u{:04x}", u32::from(character));
        } else {
            escaped_text.push(character);
        }
    }
    escaped_text
}

/// Matches C0 and C1 controls, line separators, bidirectional overrides (which would reorder the numbers next to a
/// label), and the two non-characters that XML forbids.
fn is_control_character(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_control_characters_are_escaped() {
        assert_eq!(escape_controls("θ=45° 猫\u{9b}\u{202e}\0\t"), r"θ=45° 猫\u009b\u202e\u0000\u0009");
        assert_eq!(escape_controls_in_lines("a\tb\r\nc\rd\x07"), "a\tb\nc\\u000dd\\u0007");
    }

    #[test]
    fn escaped_json_deserializes_to_the_same_value() {
        let value = json!({ "label": "\x1b\x7f\u{9b}\\\u{ffff}\r\n" });
        let escaped_json = escape_controls_in_lines(&format!("{value:#}"));
        assert!(escaped_json.is_ascii() && !escaped_json.contains('\x7f'));
        assert_eq!(serde_json::from_str::<Value>(&escaped_json).unwrap(), value);
    }
}
