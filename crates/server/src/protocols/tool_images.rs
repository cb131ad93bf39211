//! Images in tool results, for a model that takes none.

use crate::request::context::RequestContext;
use crate::request::conversation::Conversation;
use crate::request::messages::{Content, ContentPart};

const NOTE: &str = "[This model cannot see images.]";

/// An agent sends a tool's result with every later request, so an error would end its session. The
/// model is told instead, and the image is reported as ignored.
pub fn replace_unreadable(conversation: &mut Conversation, context: &mut RequestContext) {
    if context.engine.image_placeholder().is_some() {
        return;
    }
    for message in &mut conversation.messages {
        let ("tool", Content::Parts(parts)) = (message.role.as_str(), &mut message.content) else {
            continue;
        };
        for part in parts {
            if let ContentPart::Image { field, .. } = part {
                context.ignored.push(field.as_str());
                *part = ContentPart::Text { text: NOTE.into() };
            }
        }
    }
}
